rule_files: [../../../deploy/chart/rules/dcgm.yml]
tests:
  - name: the six series have dcgm-exporter's units, and keep the gpu label
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_temperature_celsius{gpu="3"}', values: "61"}
      - {series: 'gpumemd_gpu_power_watts{gpu="3"}', values: "412.5"}
      - {series: 'gpumemd_gpu_sm_clock_hertz{gpu="3"}', values: "1.98e9"}
      - {series: 'gpumemd_gpu_utilization_ratio{gpu="3"}', values: "0.75"}
      - {series: 'gpumemd_gpu_memory_used_bytes{gpu="3"}', values: "3221225472"}
      - {series: 'gpumemd_gpu_tensor_activity_ratio{gpu="3"}', values: "0.25"}
    promql_expr_test:
      - expr: '{__name__=~"DCGM_.+"}'
        eval_time: 1m
        exp_samples:
          - {labels: 'DCGM_FI_DEV_GPU_TEMP{gpu="3"}', value: 61}
          - {labels: 'DCGM_FI_DEV_POWER_USAGE{gpu="3"}', value: 412.5}
          - {labels: 'DCGM_FI_DEV_SM_CLOCK{gpu="3"}', value: 1980}
          - {labels: 'DCGM_FI_DEV_GPU_UTIL{gpu="3"}', value: 75}
          - {labels: 'DCGM_FI_DEV_FB_USED{gpu="3"}', value: 3072}
          - {labels: 'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{gpu="3"}', value: 0.25}
