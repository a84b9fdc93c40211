# Where the images are. It goes before every repository below.
imageRegistry: ""
# Install and upgrade the RLJob CRD. It stays on uninstall. Turn it off for a second release in one cluster.
installCRD: true
# The namespaces whose jobs the operator runs. Empty means all of them.
namespaces: []
# text or json, for the operator and the workers.
logFormat: text

operator:
  # An empty tag means the chart's appVersion.
  image: {repository: rljob-operator, tag: ""}
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  # One leads under a Lease, and the others stand by.
  replicas: 2
  leaseSeconds: 15
  # The delay before a first restart. It doubles with each failure, up to 64 times this.
  retrySeconds: 5
  # How often the operator checks its cache against the API server.
  auditSeconds: 60
  port: 8080
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  # On OpenShift, set runAsUser and runAsGroup to null.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# What every trainer and generation pod gets. It also takes each key of a profile, below.
worker:
  image: {repository: rljob-worker, tag: ""}
  # For the pods that run vLLM or SGLang.
  vllmImage: {repository: rljob-worker-vllm, tag: ""}
  sglangImage: {repository: rljob-worker-sglang, tag: ""}
  imagePullPolicy: IfNotPresent
  # Secrets of these names must exist in each job's namespace.
  imagePullSecrets: []
  # A device's resource name, or cpu.
  accelerator: nvidia.com/gpu
  # The time that a pod has to checkpoint when it is told to stop.
  graceSeconds: 120
  # Request the CPUs, memory and disk that the job's plan needs, where no profile or template names them.
  deriveResources: false
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  # A claim of this name in each job's namespace, laid out like ~/.cache/huggingface.
  modelCache: {claimName: "", readOnly: false}
  # The claim that is made for a job with no `storage`.
  storage: {size: 50Gi, storageClassName: "", accessModes: [ReadWriteOnce]}
  env: []
  template: {}

# Kinds of hardware that a job picks with `profile`. The folder profiles/ has some for clouds. For example:
#   h100:
#     accelerator: nvidia.com/gpu
#     nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
#     tolerations: [{key: nvidia.com/gpu, operator: Exists}]
#     resourcesPerDevice: {requests: {cpu: 12, memory: 200Gi}, limits: {memory: 200Gi}}
#     resourcesPerPod: {limits: {rdma/hca: 1}}
#     topologyKeys: [topology.kubernetes.io/zone]
#     capabilities: [IPC_LOCK]
#     env: [{name: NCCL_IB_HCA, value: mlx5}]
#     template: {}
profiles: {}

scheduling:
  # Which of kueue, volcano and scheduler-plugins the cluster has. The operator gets rights for these only.
  enabled: []
  # For a job that names no scheduler, or no queue.
  default: none
  queue: ""
  schedulerNames: {volcano: volcano, scheduler-plugins: scheduler-plugins-scheduler}

networkPolicy:
  # Admit to a job's pods only its own pods, the operator and the scrapers; and to the operator only the scrapers.
  enabled: true
  scrapers:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}

rbac:
  # Add the viewer and editor roles to Kubernetes' view, edit and admin.
  aggregate: false

# It runs the operator's image, with the operator's pull settings, security context and placement.
dashboard:
  enabled: true
  replicas: 1
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 512Mi}
  # With a host, there is an Ingress. Without tlsSecretName it gets the controller's default certificate.
  ingress: {host: "", className: "", tlsSecretName: "", annotations: {}}

monitoring:
  # The monitors and the alerts need the Prometheus Operator's CRDs.
  podMonitors: false
  # Those by which your Prometheus selects monitors and rules, such as {release: kube-prometheus-stack}.
  labels: {}
  alerts:
    enabled: false
    stalledMinutes: 30
    restartsPerHour: 3
    # A reward has collapsed when it has lost this share of its best, and at least this much.
    rewardLostShare: 0.5
    rewardLostAtLeast: 0.1
  # A ConfigMap with the dashboard, for Grafana's sidecar.
  grafana:
    enabled: false
    labels: {grafana_dashboard: "1"}
