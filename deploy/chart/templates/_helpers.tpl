{{- define "gpumemd.name" -}}
{{ contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) }}
{{- end }}

{{- define "gpumemd.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpumemd.metadata" -}}
name: {{ include "gpumemd.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "gpumemd.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name of the token's Secret, or nothing if there is no token. */}}
{{- define "gpumemd.tokenSecret" -}}
{{- if and .Values.token.existingSecret .Values.token.value }}
{{- fail "set token.existingSecret or token.value, not both" }}
{{- else if .Values.token.value }}
{{- include "gpumemd.name" . }}
{{- else if .Values.token.existingSecret }}
{{- .Values.token.existingSecret }}
{{- else if .Values.token.forReads }}
{{- fail "token.forReads needs token.existingSecret or token.value" }}
{{- end }}
{{- end }}

{{/* What the daemon and its init container have in common. It ends inside securityContext. */}}
{{- define "gpumemd.container" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
{{- end }}
