{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpumemd.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "gpumemd.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.token.forReads }}
      authorization:
        credentials: {name: {{ include "gpumemd.tokenSecret" . }}, key: token}
      {{- end }}
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: gpumemd}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # Left on, these would name the daemon's own pod as the owner of memory that is in no pod.
        - {action: labeldrop, regex: namespace|pod|container|service|endpoint}
        {{- range .Values.serviceMonitor.relabelings }}
        - {{ toJson . }}
        {{- end }}
      {{- with .Values.serviceMonitor.metricRelabelings }}
      metricRelabelings: {{ toJson . }}
      {{- end }}
{{- end }}
