# EKS, with the device plugins for NVIDIA and EFA, and worker images made by worker_image/efa.Dockerfile.
# The `rdma` profile is for P5 nodes, which have four adapters for each GPU. P5en and P6 have two and one.
worker:
  image: {repository: rljob-worker-efa}
  vllmImage: {repository: rljob-worker-vllm-efa}
  sglangImage: {repository: rljob-worker-sglang-efa}
  deriveResources: true
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  topologyKeys:
    - topology.k8s.aws/network-node-layer-3
    - topology.k8s.aws/network-node-layer-2
    - topology.kubernetes.io/zone
profiles:
  rdma:
    resourcesPerDevice: {limits: {vpc.amazonaws.com/efa: 4}}
    env:
      - {name: FI_PROVIDER, value: efa}
      # Otherwise every pod would have to request huge pages.
      - {name: FI_EFA_USE_HUGE_PAGE, value: "0"}
