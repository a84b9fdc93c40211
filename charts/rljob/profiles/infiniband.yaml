# InfiniBand or RoCE, with the shared RDMA device plugin of NVIDIA's Network Operator under its default name.
# A capability does nothing for a user other than root, so the `rdma` profile runs as root, and needs a namespace at
# the `privileged` Pod Security level. Where the nodes' runtime has LimitMEMLOCK=infinity, drop its last two keys.
worker:
  deriveResources: true
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  topologyKeys: [network.topology.nvidia.com/leaf, network.topology.nvidia.com/spine, topology.kubernetes.io/zone]
profiles:
  rdma:
    resourcesPerPod: {limits: {rdma/rdma_shared_device_a: 1}}
    capabilities: [IPC_LOCK]
    template: {spec: {securityContext: {runAsNonRoot: false, runAsUser: 0}}}
