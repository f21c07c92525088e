{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpumemd.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpumemd.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with no peers would let everybody in. */}}
  {{- with .Values.networkPolicy.from }}
  ingress:
    - ports: [{port: http}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
