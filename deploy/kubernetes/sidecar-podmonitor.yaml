# Has the Prometheus Operator scrape the sidecars of this namespace.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpumemd-sidecar
spec:
  selector:
    matchLabels:
      gpumemd/sidecar: "true"
  podMetricsEndpoints:
    - port: gpumemd
      interval: 15s
      honorLabels: true
      relabelings:
        # A job of their own keeps them apart from a DaemonSet that sees the same GPUs.
        - {action: replace, targetLabel: job, replacement: gpumemd-sidecar}
        - {action: replace, targetLabel: instance, sourceLabels: [namespace, pod], separator: /}
        # It would name the sidecar as the container that holds the memory.
        - {action: labeldrop, regex: container}
