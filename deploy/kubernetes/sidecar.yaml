# A job with gpumemd as its sidecar. It passes Pod Security "restricted", and needs Kubernetes 1.29 or newer.
# Put in your two images. The application's stays as it is: it needs Python 3.10 or newer, but no gpumemd.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
  labels:
    gpumemd/sidecar: "true"  # For sidecar-podmonitor.yaml.
spec:
  restartPolicy: Never
  shareProcessNamespace: true  # So that the sidecar can tell which process reports.
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}

  initContainers:
    - name: gpumemd-agent
      image: &gpumemd registry.example.com/gpumemd:0.2.0
      args: [inject, /gpumemd-agent]
      securityContext: &confined
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
      resources: &resources
        requests: {cpu: 50m, memory: 128Mi}
        limits: {memory: 256Mi}
      volumeMounts:
        - {name: gpumemd-agent, mountPath: /gpumemd-agent}

    - name: gpumemd
      image: *gpumemd
      restartPolicy: Always  # A native sidecar: it outlives the job, but does not keep the pod running.
      args: [serve]
      env:
        - &socket {name: GPUMEMD_SOCKET, value: /run/gpumemd/gpumemd.sock}
        - name: GPUMEMD_POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        - name: GPUMEMD_POD_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
      ports:
        - {name: gpumemd, containerPort: 9478}
      # No startup or readiness probe, which would make the application wait for its monitor.
      livenessProbe:
        httpGet: {path: /livez, port: gpumemd}
        initialDelaySeconds: 30
        timeoutSeconds: 5
        failureThreshold: 6
      securityContext: *confined
      resources: *resources
      volumeMounts:
        - {name: gpumemd-socket, mountPath: /run/gpumemd}
        - {name: gpumemd-state, mountPath: /var/lib/gpumemd}

  containers:
    - name: trainer
      image: registry.example.com/trainer:1.0
      env:
        - *socket
        # This replaces the image's PYTHONPATH. If it has one, append it after a colon.
        - {name: PYTHONPATH, value: /gpumemd-agent/gpumemd/agent/boot}
        - {name: GPUMEMD_CLIENT_NAME, value: trainer}
      securityContext:
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: gpumemd-agent, mountPath: /gpumemd-agent, readOnly: true}
        - {name: gpumemd-socket, mountPath: /run/gpumemd, readOnly: true}

  volumes:
    - {name: gpumemd-agent, emptyDir: {}}
    - {name: gpumemd-socket, emptyDir: {}}
    - {name: gpumemd-state, emptyDir: {}}
