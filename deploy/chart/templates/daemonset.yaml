{{- $security := mergeOverwrite (include "gpumemd.user" . | fromYaml) (.Values.podSecurityContext | default dict) }}
{{- $own := mergeOverwrite (include "gpumemd.confined" . | fromYaml) (.Values.securityContext | default dict) }}
{{- $group := merge (dict) (pick $own "runAsGroup") $security | dig "runAsGroup" 0 | int }}
{{- $nri := (.Values.nri).enabled }}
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
            {{- $names := list }}
            {{- range .Values.extraEnv }}
            {{- $names = append $names .name }}
            - {{ toJson . }}
            {{- end }}
            {{- if not (or $nri (has "NVIDIA_VISIBLE_DEVICES" $names)) }}
            # Access to every GPU, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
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
        {{- with $tokenSecret }}
        - name: token
          secret: {secretName: {{ . }}, defaultMode: 0440}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
