{{- $security := mergeOverwrite (include "gpumemd.user" . | fromYaml) (.Values.podSecurityContext | default dict) }}
{{- $own := mergeOverwrite (include "gpumemd.confined" . | fromYaml) (.Values.securityContext | default dict) }}
{{- $group := merge (dict) (pick $own "runAsGroup") $security | dig "runAsGroup" 0 | int }}
{{- $nri := (.Values.nri).enabled }}
{{- $jobMapping := .Values.hostPaths.jobMapping }}
{{- $env := dict "GPUMEMD_CGROUP_ROOT" "/host/cgroup" }}
{{- if $jobMapping }}
{{- $_ := set $env "GPUMEMD_JOB_MAPPING_DIR" "/host/job-mapping" }}
{{- end }}
{{- if not $nri }}
{{- /* Access to every GPU, without taking one from the scheduler. */}}
{{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "all" }}
{{- end }}
{{- $tokenSecret := include "gpumemd.tokenSecret" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpumemd.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpumemd.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- merge (include "gpumemd.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: gpumemd
        {{- if $nri }}
        nvidia.cdi.k8s.io/container.gpumemd: management.nvidia.com/gpu=all
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # NVML lists only the processes of the reader's PID namespace.
      hostPID: true
      automountServiceAccountToken: false
      # A Service named gpumemd would fill the environment with GPUMEMD_ variables.
      enableServiceLinks: false
      {{- if and .Values.runtimeClassName (not $nri) }}
      runtimeClassName: {{ .Values.runtimeClassName }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      # Giving a node this label takes the daemon off it, which releases the driver.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: gpumemd/paused, operator: DoesNotExist}
      securityContext:
        {{- mergeOverwrite (dict "fsGroup" $group) $security | toYaml | nindent 8 }}

      initContainers:
        # The kubelet makes these root's. As their owner, root needs no capability to give them to its group.
        - name: directories
          {{- include "gpumemd.container" . | nindent 10 }}
          securityContext:
            {{- include "gpumemd.confined" . | nindent 12 }}
            runAsNonRoot: false
            runAsGroup: {{ $group }}
            runAsUser: 0
          command:
            - sh
            - -c
            - install -d -g {{ $group }} -m 775 /run/gpumemd && install -d -g {{ $group }} -m 770 /var/lib/gpumemd
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd}
            - {name: state, mountPath: /var/lib/gpumemd}

      containers:
        - name: gpumemd
          {{- include "gpumemd.container" . | nindent 10 }}
          securityContext:
            {{- toYaml $own | nindent 12 }}
          args:
            - serve
            - --socket=/run/gpumemd/gpumemd.sock
            {{- if $tokenSecret }}
            - --token-file=/etc/gpumemd/token
            {{- end }}
            {{- if .Values.token.forReads }}
            - --token-for-reads
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: GPUMEMD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- range .Values.extraEnv }}
            {{- $_ := unset $env .name }}
            - {{ toJson . }}
            {{- end }}
            {{- range $name, $value := $env }}
            - {name: {{ $name }}, value: {{ $value }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 9478}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          # It fails when access to the GPUs was lost, which a restart mends, but not when there is no driver.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd}
            - {name: state, mountPath: /var/lib/gpumemd}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
            - {name: host-cgroups, mountPath: /host/cgroup, readOnly: true}
            {{- if $jobMapping }}
            - {name: host-job-mapping, mountPath: /host/job-mapping, readOnly: true}
            {{- end }}
            {{- if $tokenSecret }}
            - {name: token, mountPath: /etc/gpumemd, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}

      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.hostPaths.socket }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote .Values.hostPaths.state }}, type: DirectoryOrCreate}
        - name: container-logs
          hostPath: {path: {{ quote .Values.hostPaths.containerLogs }}, type: Directory}
        - name: host-cgroups
          hostPath: {path: {{ .Values.hostPaths.cgroups | default "/sys/fs/cgroup" | quote }}, type: Directory}
        {{- with $jobMapping }}
        - name: host-job-mapping
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with $tokenSecret }}
        - name: token
          secret: {secretName: {{ . }}, defaultMode: 0440}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
