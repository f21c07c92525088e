{{- if .Values.token.value }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpumemd.metadata" . | nindent 2 }}
data:
  token: {{ toString .Values.token.value | b64enc }}
{{- end }}
