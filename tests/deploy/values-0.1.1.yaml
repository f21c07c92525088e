image:
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
extraArgs: []
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - operator: Exists
priorityClassName: ""
podAnnotations: {}
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 512Mi
hostPaths:
  socket: /run/gpumemd
  state: /var/lib/gpumemd
  containerLogs: /var/log/containers
token:
  existingSecret: ""
  value: ""
  forReads: false
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  dcgm: false
  labels: {}
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
networkPolicy:
  enabled: false
  from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
