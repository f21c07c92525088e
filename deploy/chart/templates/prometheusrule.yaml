{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpumemd.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- (.Files.Get "rules/alerts.yml" | fromYaml).groups | toYaml | nindent 4 }}
    {{- if .Values.prometheusRule.allocation }}
    {{- (.Files.Get "rules/allocation.yml" | fromYaml).groups | toYaml | nindent 4 }}
    {{- end }}
    {{- if .Values.prometheusRule.dcgm }}
    {{- (.Files.Get "rules/dcgm.yml" | fromYaml).groups | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
