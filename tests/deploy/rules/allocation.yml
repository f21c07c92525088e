rule_files: [../../../deploy/chart/rules/allocation.yml]
tests:
  - name: on two nodes, pods that use none, some or all of their GPUs or MIG instances, and one that has ended
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_up{instance="a", gpu="0"}', values: 1+0x30}
      - {series: 'gpumemd_gpu_up{instance="b", gpu="0"}', values: 1+0x30}
      - series: 'kube_pod_container_resource_requests{node="a", namespace="n", pod="none", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 2+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="none", uid="1", phase="Running"}', values: 1+0x30}
      - series: 'kube_pod_container_resource_requests{replica="2", node="a", namespace="n", pod="none", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 2+0x30
      - {series: 'kube_pod_status_phase{replica="2", namespace="n", pod="none", uid="1", phase="Running"}', values: 1+0x30}
      - series: 'kube_pod_container_resource_requests{node="a", namespace="n", pod="some", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 4+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="some", uid="1", phase="Running"}', values: 1+0x30}
      - {series: 'gpumemd_workload_gpu_memory_peak_bytes{instance="a", gpu="2", namespace="n", pod="some"}', values: 1e9+0x30}
      - {series: 'gpumemd_workload_gpu_memory_peak_bytes{instance="a", gpu="2", container="second", namespace="n", pod="some"}', values: 1e9+0x30}
      - series: 'kube_pod_container_resource_requests{node="a", namespace="n", pod="all", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 2+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="all", uid="1", phase="Running"}', values: 1+0x30}
      - {series: 'gpumemd_workload_gpu_memory_peak_bytes{instance="a", gpu="0", namespace="n", pod="all"}', values: 1e9+0x30}
      - {series: 'gpumemd_workload_gpu_memory_peak_bytes{instance="a", gpu="1", namespace="n", pod="all"}', values: 1e9+0x30}
      - series: 'kube_pod_container_resource_requests{node="b", namespace="n", pod="mig", uid="1", container="c", resource="nvidia_com_mig_1g_10gb"}'
        values: 3+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="mig", uid="1", phase="Running"}', values: 1+0x30}
      - {series: 'gpumemd_workload_gpu_memory_peak_bytes{instance="b", gpu="0", namespace="n", pod="mig"}', values: 1e9+0x30}
      - {series: 'gpumemd_mig_memory_capacity_bytes{instance="b", gpu="0", mig_uuid="MIG-1"}', values: 1e10+0x30}
      - series: 'kube_pod_container_resource_requests{node="b", namespace="n", pod="ended", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 1+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="ended", uid="1", phase="Running"}', values: 0+0x30}
      - series: 'kube_pod_container_resource_requests{node="b", namespace="n", pod="cpu", uid="1", container="c", resource="cpu"}'
        values: 8+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="cpu", uid="1", phase="Running"}', values: 1+0x30}
    promql_expr_test:
      - expr: sum by (pod) (pod:gpumemd_gpus_allocated:sum)
        eval_time: 5m
        exp_samples:
          - {labels: '{pod="none"}', value: 2}
          - {labels: '{pod="some"}', value: 4}
          - {labels: '{pod="all"}', value: 2}
          - {labels: '{pod="mig"}', value: 3}
      - expr: sum by (pod) (pod:gpumemd_gpus_unused:sum)
        eval_time: 5m
        exp_samples:
          - {labels: '{pod="none"}', value: 2}
          - {labels: '{pod="some"}', value: 3}
          - {labels: '{pod="all"}', value: 0}
          - {labels: '{pod="mig"}', value: 0}
      - expr: sum by (pod) (pod_uid:gpumemd_gpus_never_used:min)
        eval_time: 5m
        exp_samples:
          - {labels: '{pod="none"}', value: 2}
          - {labels: '{pod="some"}', value: 3}
          - {labels: '{pod="all"}', value: 0}
          - {labels: '{pod="mig"}', value: 0}

  - name: a use long ago is remembered over a restart, during which nothing is known
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_up{instance="a", gpu="0"}', values: 1+0x9 stale _x9 1+0x10}
      - series: 'kube_pod_container_resource_requests{node="a", namespace="n", pod="once", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 1+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="once", uid="1", phase="Running"}', values: 1+0x30}
      - {series: 'gpumemd_workload_gpu_memory_peak_bytes{instance="a", gpu="0", namespace="n", pod="once"}', values: _ _ 1e9 1e9 stale}
    promql_expr_test:
      - expr: sum by (pod) (pod_uid:gpumemd_gpus_never_used:min)
        eval_time: 1m
        exp_samples:
          - {labels: '{pod="once"}', value: 1}
      - expr: sum by (pod) (pod:gpumemd_gpus_unused:sum)
        eval_time: 15m
      - expr: sum by (pod) (pod_uid:gpumemd_gpus_never_used:min)
        eval_time: 15m
      - expr: sum by (pod) (pod:gpumemd_gpus_unused:sum)
        eval_time: 25m
        exp_samples:
          - {labels: '{pod="once"}', value: 1}
      - expr: sum by (pod) (pod_uid:gpumemd_gpus_never_used:min)
        eval_time: 25m
        exp_samples:
          - {labels: '{pod="once"}', value: 0}

  - name: a new pod of the same name starts afresh
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_up{instance="a", gpu="0"}', values: 1+0x30}
      - series: 'kube_pod_container_resource_requests{node="a", namespace="n", pod="again", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 1+0x9 stale
      - {series: 'kube_pod_status_phase{namespace="n", pod="again", uid="1", phase="Running"}', values: 1+0x9 stale}
      - {series: 'gpumemd_workload_gpu_memory_peak_bytes{instance="a", gpu="0", namespace="n", pod="again"}', values: 1e9+0x9 stale}
      - series: 'kube_pod_container_resource_requests{node="a", namespace="n", pod="again", uid="2", container="c", resource="nvidia_com_gpu"}'
        values: _x12 1+0x18
      - {series: 'kube_pod_status_phase{namespace="n", pod="again", uid="2", phase="Running"}', values: _x12 1+0x18}
    promql_expr_test:
      - expr: sum by (pod) (pod_uid:gpumemd_gpus_never_used:min)
        eval_time: 5m
        exp_samples:
          - {labels: '{pod="again"}', value: 0}
      - expr: sum by (pod) (pod_uid:gpumemd_gpus_never_used:min)
        eval_time: 20m
        exp_samples:
          - {labels: '{pod="again"}', value: 1}

  - name: nothing is called unused where a GPU is down, a holder has no name, or no daemon runs
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_up{instance="a", gpu="0"}', values: 0+0x30}
      - series: 'kube_pod_container_resource_requests{node="a", namespace="n", pod="down", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 1+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="down", uid="1", phase="Running"}', values: 1+0x30}
      - {series: 'gpumemd_gpu_up{instance="b", gpu="0"}', values: 1+0x30}
      - {series: 'gpumemd_workload_gpu_memory_bytes{instance="b", gpu="0"}', values: 1e9+0x30}
      - series: 'kube_pod_container_resource_requests{node="b", namespace="n", pod="unnamed", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 1+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="unnamed", uid="1", phase="Running"}', values: 1+0x30}
      - series: 'kube_pod_container_resource_requests{node="c", namespace="n", pod="unwatched", uid="1", container="c", resource="nvidia_com_gpu"}'
        values: 1+0x30
      - {series: 'kube_pod_status_phase{namespace="n", pod="unwatched", uid="1", phase="Running"}', values: 1+0x30}
    promql_expr_test:
      - expr: sum by (pod) (pod:gpumemd_gpus_allocated:sum)
        eval_time: 5m
        exp_samples:
          - {labels: '{pod="down"}', value: 1}
          - {labels: '{pod="unnamed"}', value: 1}
          - {labels: '{pod="unwatched"}', value: 1}
      - expr: sum by (pod) (pod:gpumemd_gpus_unused:sum)
        eval_time: 5m
      - expr: sum by (pod) (pod_uid:gpumemd_gpus_never_used:min)
        eval_time: 5m
