# GKE. The `rdma` profile is for whole A3 Ultra or A4 nodes, with the networks rdma-0 to rdma-7 and Google's
# nccl-rdma-installer. Its host path needs a namespace at the `privileged` Pod Security level.
worker:
  deriveResources: true
  topologyKeys:
    - cloud.google.com/gce-topology-subblock
    - cloud.google.com/gce-topology-block
    - topology.kubernetes.io/zone
profiles:
  rdma:
    env:
      - {name: LD_LIBRARY_PATH, value: "/usr/local/gib/lib64:/usr/local/nvidia/lib64"}
      - {name: NCCL_NET, value: gIB}
      # Google's settings for this fabric.
      - {name: NCCL_CROSS_NIC, value: "0"}
      - {name: NCCL_NET_GDR_LEVEL, value: PIX}
      - {name: NCCL_IB_GID_INDEX, value: "3"}
      - {name: NCCL_IB_ADAPTIVE_ROUTING, value: "1"}
      - {name: NCCL_IB_QPS_PER_CONNECTION, value: "4"}
      - {name: NCCL_IB_TC, value: "52"}
      - {name: NCCL_IB_FIFO_TC, value: "84"}
    template:
      metadata:
        annotations:
          networking.gke.io/default-interface: eth0
          networking.gke.io/interfaces: >-
            [{"interfaceName": "eth0", "network": "default"},
            {"interfaceName": "eth2", "network": "rdma-0"}, {"interfaceName": "eth3", "network": "rdma-1"},
            {"interfaceName": "eth4", "network": "rdma-2"}, {"interfaceName": "eth5", "network": "rdma-3"},
            {"interfaceName": "eth6", "network": "rdma-4"}, {"interfaceName": "eth7", "network": "rdma-5"},
            {"interfaceName": "eth8", "network": "rdma-6"}, {"interfaceName": "eth9", "network": "rdma-7"}]
      spec:
        volumes: [{name: gib, hostPath: {path: /home/kubernetes/bin/gib}}]
        containers: [{name: worker, volumeMounts: [{name: gib, mountPath: /usr/local/gib, readOnly: true}]}]
