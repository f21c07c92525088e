# GPUs that Kubernetes gave to pods that do not use them. Requests and phases come from kube-state-metrics.
# Its `node` must be gpumemd's `instance`, as the chart's ServiceMonitor has it.
groups:
  - name: gpumemd-allocation
    rules:
      # A pod that is pending or has ended keeps its request, but has no GPU to use.
      - record: pod:gpumemd_gpus_allocated:sum
        expr: |
          sum by (instance, namespace, pod) (label_replace(
            max by (node, namespace, pod, container, resource) (
              kube_pod_container_resource_requests{resource=~"nvidia_com_(gpu|mig_).*"} > 0
            ), "instance", "$1", "node", "(.+)"
          ))
          and on (namespace, pod) kube_pod_status_phase{phase="Running"} == 1

      # Absent unless the node's daemon sees all of its GPUs and can name who holds them: not known is not unused.
      # The peak catches a use between two scrapes. A workload's series do not tell the MIG instances of a GPU
      # apart, so a pod that uses one is taken to use all that it has.
      - record: pod:gpumemd_gpus_unused:sum
        expr: |
          clamp_min(
            pod:gpumemd_gpus_allocated:sum - (
              Inf * count by (instance, namespace, pod) (
                gpumemd_workload_gpu_memory_peak_bytes > 0 and on (instance, gpu) gpumemd_mig_memory_capacity_bytes
              )
              or count by (instance, namespace, pod) (
                max by (instance, namespace, pod, gpu) (gpumemd_workload_gpu_memory_peak_bytes) > 0
              )
              or 0 * pod:gpumemd_gpus_allocated:sum
            ), 0
          )
          and on (instance) min by (instance) (gpumemd_gpu_up) == 1
          unless on (instance) gpumemd_workload_gpu_memory_bytes{namespace="", slurm_job="", user=""} > 0

      # The least that was unused at any time. Taking in the rule's own last value keeps the range short, and
      # carries the answer over a restart. `uid` keeps a new pod from inheriting from one of the same name.
      - record: pod_uid:gpumemd_gpus_never_used:min
        expr: |
          min by (instance, namespace, pod, uid) (
            pod:gpumemd_gpus_unused:sum * on (namespace, pod) group_right (instance)
              max by (namespace, pod, uid) (kube_pod_status_phase{phase="Running"} == 1)
            or label_replace(last_over_time(pod_uid:gpumemd_gpus_never_used:min[6h]), "earlier", "yes", "", "")
          )
          and on (namespace, pod, uid) kube_pod_status_phase{phase="Running"} == 1
          and on (instance, namespace, pod) pod:gpumemd_gpus_unused:sum
