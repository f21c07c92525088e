image:
  # Required. No image is published: build the Dockerfile and push it to your registry.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Further flags of `gpumemd serve`, such as ["--max-pids=0"].
extraArgs: []
# For the daemon's container, in Kubernetes' own form. A variable replaces the chart's of the same name.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# The runtime that brings NVML. Set "" where it is the default runtime.
runtimeClassName: nvidia
# Set this where the GPU Operator has `cdi.nriPluginEnabled`, and so no runtime class.
nri:
  enabled: false
# The GPU Operator sets this label. To select by another, set this one to null.
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - operator: Exists
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# Merged over the chart's own, which are user 60978, no capability and a read-only root.
podSecurityContext: {}
# The same for the daemon's container.
securityContext: {}

# No CPU limit: a throttled watcher misses peaks.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 512Mi

hostPaths:
  # Jobs mount this to report their pools.
  socket: /run/gpumemd
  state: /var/lib/gpumemd
  # The names of the kubelet's links here tell each container's pod. The logs themselves are not mounted.
  containerLogs: /var/log/containers
  # For each pod's host memory, its limit and its OOM kills. A container's own mount shows only itself.
  cgroups: /sys/fs/cgroup
  # For Slurm on Kubernetes: dcgm-exporter's job-mapping directory, such as /var/lib/dcgm-exporter/job-mapping.
  jobMapping: ""

# The bearer token. Without one, nothing can be written over HTTP.
token:
  # A Secret with the key `token`, or else the token itself, from which the chart makes one.
  existingSecret: ""
  value: ""
  # Demand it for reads too. The ServiceMonitor then sends it.
  forReads: false

serviceMonitor:
  enabled: false
  # At most half of the peak window, which is 2m.
  interval: 15s
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  # Applied after the chart's own, which set `job` and `instance`.
  relabelings: []
  metricRelabelings: []

prometheusRule:
  enabled: false
  # Also record the six series of dcgm-exporter's dashboard.
  dcgm: false
  # Also record which pods were given GPUs and do not use them. This needs kube-state-metrics.
  allocation: true
  labels: {}

dashboards:
  enabled: false
  # What Grafana's dashboard sidecar selects ConfigMaps by.
  labels:
    grafana_dashboard: "1"

# An admission policy that adds the sidecar and the agent to GPU pods, in namespaces labelled gpumemd/inject=true.
# It needs Kubernetes 1.36, or 1.34 with the feature gate MutatingAdmissionPolicy.
injection:
  enabled: false
  # Of each of the two containers that it adds.
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
    limits:
      memory: 256Mi

# Lets only these peers in, and nothing out.
networkPolicy:
  enabled: false
  from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
