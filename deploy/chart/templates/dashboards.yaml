{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpumemd.metadata" . | nindent 2 }}
    {{- with .Values.dashboards.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  gpumemd-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
