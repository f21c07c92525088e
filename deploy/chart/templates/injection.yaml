{{- /* What the policy adds to a pod. It shares no process namespace, because some images must be PID 1. */}}
{{- define "gpumemd.injected" -}}
{{- $security := merge (include "gpumemd.user" . | fromYaml) (include "gpumemd.confined" . | fromYaml) }}
initContainers:
  - name: gpumemd-agent
    image: &image {{ include "gpumemd.image" . | quote }}
    imagePullPolicy: &pull {{ .Values.image.pullPolicy | quote }}
    securityContext: &security {{ toJson $security }}
    resources: &resources {{ .Values.injection.resources | default dict | toJson }}
    args: [inject, /gpumemd-agent]
    volumeMounts:
      - {name: gpumemd-agent, mountPath: /gpumemd-agent}
  - name: gpumemd
    image: *image
    imagePullPolicy: *pull
    securityContext: *security
    resources: *resources
    restartPolicy: Always
    args: [serve]
    env:
      - &socket {name: GPUMEMD_SOCKET, value: /run/gpumemd/gpumemd.sock}
      - {name: GPUMEMD_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - {name: GPUMEMD_POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
    ports:
      - {name: gpumemd, containerPort: 9478}
    livenessProbe:
      httpGet: {path: /livez, port: gpumemd}
      initialDelaySeconds: 30
      timeoutSeconds: 5
      failureThreshold: 6
    volumeMounts:
      - {name: gpumemd-socket, mountPath: /run/gpumemd}
      - {name: gpumemd-state, mountPath: /var/lib/gpumemd}
volumes:
  - {name: gpumemd-agent, emptyDir: {}}
  - {name: gpumemd-socket, emptyDir: {}}
  - {name: gpumemd-state, emptyDir: {}}
# These two are for each container that gets the agent.
env: [*socket]
volumeMounts:
  - {name: gpumemd-agent, mountPath: /gpumemd-agent, readOnly: true}
  - {name: gpumemd-socket, mountPath: /run/gpumemd, readOnly: true}
{{- end }}

{{- if (.Values.injection).enabled }}
{{- $version := semverCompare ">=1.36-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1" }}
{{- $metadata := omit (include "gpumemd.metadata" . | fromYaml) "namespace" }}
{{- $added := include "gpumemd.injected" . | fromYaml }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata: {{ toJson $metadata }}
spec:
  # There is one mutation, so a failure leaves the pod as it came.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  # failurePolicy does not cover a pod that the patch makes invalid or unable to start. Such pods are left out.
  matchConditions:
    - name: nothing-of-ours-is-taken
      expression: >-
        object.spec.?volumes.orValue([]).all(v, !v.name.startsWith("gpumemd"))
        && (object.spec.containers + object.spec.?initContainers.orValue([])).all(c,
          !c.name.startsWith("gpumemd")
          && c.?ports.orValue([]).all(p, p.containerPort != 9478 && p.?name.orValue("") != "gpumemd")
          && c.?env.orValue([]).all(e, e.name != "GPUMEMD_SOCKET")
          && c.?volumeMounts.orValue([]).all(m, !m.mountPath.matches("^(/var)?/run/gpumemd|^/gpumemd-agent")))
    - name: has-its-own-ports
      expression: "!object.spec.?hostNetwork.orValue(false)"
    - name: has-no-pod-level-resources-to-exceed
      expression: "!has(object.spec.resources)"
    - name: is-linux
      expression: object.spec.?os.?name.orValue("linux") == "linux"
  variables:
    - name: added
      expression: {{ include "gpumemd.cel" $added | quote }}
    - name: boot
      expression: '"/gpumemd-agent/gpumemd/agent/boot"'
    - name: optedIn
      expression: object.metadata.?labels[?"gpumemd/inject"].orValue("") == "true"
    # For each container, the places of PYTHONPATH in its env.
    - name: paths
      expression: >-
        object.spec.containers.map(c, c.?env.orValue([]).transformList(j, e, e.name == "PYTHONPATH", j))
    # An image's PYTHONPATH cannot be seen here, and ours would replace it. That is safe only if the manifest
    # replaces it anyway, or the pod's label says so.
    - name: chosen
      expression: >-
        object.spec.containers.transformList(i, c,
          (has(c.resources.claims) || c.resources.?limits.orValue({}).exists(name,
            name.matches("^nvidia\\.com/(gpu|mig-)") && c.resources.limits[name] != "0"))
          && (variables.optedIn || variables.paths[i].exists(j,
            !c.env[j].?valueFrom.?configMapKeyRef.?optional.orValue(false)
            && !c.env[j].?valueFrom.?secretKeyRef.?optional.orValue(false))),
          i)
    - name: targets
      expression: >-
        variables.chosen.map(i, {
          "at": dyn("/spec/containers/" + string(i)),
          "spec": dyn(object.spec.containers[i]),
          "path": dyn(size(variables.paths[i]) == 0 ? -1 : variables.paths[i].max())})
    # By where their PYTHONPATH is. The kubelet fills in `$(NAME)` from envFrom or from an earlier variable.
    - name: withoutPath
      expression: variables.targets.filter(t, t.path < 0)
    - name: withValue
      expression: variables.targets.filter(t, t.path >= 0 && !has(t.spec.env[t.path].valueFrom))
    - name: withReference
      expression: variables.targets.filter(t, t.path >= 0 && has(t.spec.env[t.path].valueFrom))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        # An empty PYTHONPATH gets no colon, which would add the working directory.
        expression: |
          size(variables.targets) == 0 ? [] :
          (has(object.metadata.labels) ? [] : [JSONPatch{op: "add", path: "/metadata/labels", value: {}}])
          + [JSONPatch{op: "add", path: "/metadata/labels/gpumemd~1sidecar", value: "true"}]
          {{- range list "initContainers" "volumes" }}
          + (has(object.spec.{{ . }}) ? [] : [JSONPatch{op: "add", path: "/spec/{{ . }}", value: []}])
          + variables.added.{{ . }}.map(each, JSONPatch{op: "add", path: "/spec/{{ . }}/-", value: each})
          {{- end }}
          {{- range $list := list "env" "volumeMounts" }}
          + variables.targets.map(t, !has(t.spec.{{ $list }}),
              JSONPatch{op: "add", path: t.at + "/{{ $list }}", value: []})
          {{- range $n, $_ := get $added $list }}
          + variables.targets.map(t,
              JSONPatch{op: "add", path: t.at + "/{{ $list }}/-", value: variables.added.{{ $list }}[{{ $n }}]})
          {{- end }}
          {{- end }}
          + variables.withoutPath.map(t, JSONPatch{op: "add", path: t.at + "/env/-", value: {
              "name": "PYTHONPATH", "value": variables.boot + (has(t.spec.envFrom) ? ":$(PYTHONPATH)" : "")}})
          + variables.withValue.map(t, JSONPatch{op: "add", path: t.at + "/env/" + string(t.path) + "/value",
              value: variables.boot + (has(t.spec.env[t.path].value) ? ":" + t.spec.env[t.path].value : "")})
          + variables.withReference.map(t,
              JSONPatch{op: "add", path: t.at + "/env/" + string(t.path) + "/name", value: "OWN_PYTHONPATH"})
          + variables.withReference.map(t, JSONPatch{op: "add", path: t.at + "/env/" + string(t.path + 1), value: {
              "name": "PYTHONPATH", "value": variables.boot + ":$(OWN_PYTHONPATH)"}})
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {{ toJson $metadata }}
spec:
  policyName: {{ $metadata.name }}
  matchResources:
    namespaceSelector:
      matchLabels: {gpumemd/inject: "true"}
    objectSelector:
      matchExpressions:
        - {key: gpumemd/inject, operator: NotIn, values: ["false"]}
{{- end }}
