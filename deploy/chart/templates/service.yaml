apiVersion: v1
kind: Service
metadata:
  {{- include "gpumemd.metadata" . | nindent 2 }}
spec:
  # Each daemon knows its own node only, so there is nothing to balance.
  clusterIP: None
  selector:
    {{- include "gpumemd.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 9478, targetPort: http}
