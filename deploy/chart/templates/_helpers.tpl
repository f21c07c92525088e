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

{{- define "gpumemd.image" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
{{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{/* The image's user and group. */}}
{{- define "gpumemd.user" -}}
runAsNonRoot: true
runAsUser: 60978
runAsGroup: 60978
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "gpumemd.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
{{- end }}

{{/* What the daemon and its init container have in common. */}}
{{- define "gpumemd.container" -}}
image: {{ include "gpumemd.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
{{- end }}

{{/* A value as a CEL literal. CEL wants one type for all members of a map or list, hence dyn(). */}}
{{- define "gpumemd.cel" -}}
{{- if kindIs "map" . -}}
dyn({ {{- range $key, $value := . }}{{ toJson $key }}: {{ include "gpumemd.cel" $value }}, {{ end -}} })
{{- else if kindIs "slice" . -}}
dyn([{{ range . }}{{ include "gpumemd.cel" . }}, {{ end }}])
{{- else -}}
dyn({{ toJson . }})
{{- end -}}
{{- end }}
