# The six series of dcgm-exporter's standard dashboard, in its units.
# Do not load these while dcgm-exporter is still scraped, or every GPU counts twice.
groups:
  - name: gpumemd-dcgm
    rules:
      - record: DCGM_FI_DEV_GPU_TEMP
        expr: gpumemd_gpu_temperature_celsius
      - record: DCGM_FI_DEV_POWER_USAGE
        expr: gpumemd_gpu_power_watts
      - record: DCGM_FI_DEV_SM_CLOCK
        expr: gpumemd_gpu_sm_clock_hertz / 1e6
      - record: DCGM_FI_DEV_GPU_UTIL
        expr: gpumemd_gpu_utilization_ratio * 100
      - record: DCGM_FI_DEV_FB_USED
        expr: gpumemd_gpu_memory_used_bytes / 2^20
      - record: DCGM_FI_PROF_PIPE_TENSOR_ACTIVE
        expr: gpumemd_gpu_tensor_activity_ratio
