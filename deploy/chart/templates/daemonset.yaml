{{- $id := 60978 }}{{/* The image's user and group. */}}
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
        {{- include "gpumemd.selector" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: gpumemd
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # NVML lists only the processes of the reader's PID namespace.
      hostPID: true
      automountServiceAccountToken: false
      # A Service named gpumemd would fill the environment with GPUMEMD_ variables.
      enableServiceLinks: false
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . }}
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
        runAsNonRoot: true
        runAsUser: {{ $id }}
        runAsGroup: {{ $id }}
        fsGroup: {{ $id }}
        seccompProfile: {type: RuntimeDefault}

      initContainers:
        # The kubelet makes these root's. As their owner, root needs no capability to give them to its group.
        - name: directories
          {{- include "gpumemd.container" . | nindent 10 }}
            runAsNonRoot: false
            runAsUser: 0
          command:
            - sh
            - -c
            - install -d -g {{ $id }} -m 775 /run/gpumemd && install -d -g {{ $id }} -m 770 /var/lib/gpumemd
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd}
            - {name: state, mountPath: /var/lib/gpumemd}

      containers:
        - name: gpumemd
          {{- include "gpumemd.container" . | nindent 10 }}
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
            # Access to every GPU, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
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
