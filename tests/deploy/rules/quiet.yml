# Healthy nodes, on which no alert may fire at any moment in four hours.
rule_files: [../../../deploy/chart/rules/alerts.yml]
tests:
  - name: a busy server takes 98% of a GPU at once, and uses a third of that pool
    interval: 1m
    input_series:
      - &capacity {series: 'gpumemd_gpu_memory_capacity_bytes{gpu="0"}', values: 80.5e9+0x240}
      - {series: 'gpumemd_gpu_memory_used_bytes{gpu="0"}', values: 0+0x29 78.4e9+0x210}
      - {series: 'gpumemd_gpu_memory_peak_bytes{gpu="0"}', values: 0+0x29 78.4e9+0x210}
      - {series: 'gpumemd_gpu_memory_free_bytes{gpu="0"}', values: 80e9+0x29 1.6e9+0x210}
      - {series: 'gpumemd_workload_gpu_memory_bytes{gpu="0", pod="server"}', values: _x30 78.4e9+0x210}
      - {series: 'gpumemd_workload_pool_reserved_bytes{gpu="0", pod="server"}', values: _x30 77e9+0x210}
      - {series: 'gpumemd_workload_pool_used_bytes{gpu="0", pod="server"}', values: _x30 25e9+0x210}
      - {series: 'gpumemd_workload_gpu_utilization_ratio{gpu="0", pod="server"}', values: _x30 0+0x9 0.6+0x200}
    promql_expr_test: &nothing_ever_fired
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[4h])', eval_time: 4h}

  - name: a server loads its model for ten minutes, probes the limit, preallocates, and later grows a little
    interval: 1m
    input_series:
      - *capacity
      - {series: 'gpumemd_gpu_memory_used_bytes{gpu="0"}', values: 0+0x29 0+5e9x10 50e9 77e9+0x9 77.2e9+0x9 77.4e9+0x180}
      - {series: 'gpumemd_gpu_memory_peak_bytes{gpu="0"}', values: 0+0x29 0+5e9x10 79e9+0x2 77e9+0x7 77.2e9+0x9 77.4e9+0x180}
      - {series: 'gpumemd_gpu_memory_free_bytes{gpu="0"}', values: 80e9+0x29 80e9-5e9x10 30e9 3e9+0x9 2.8e9+0x9 2.6e9+0x180}
    promql_expr_test: *nothing_ever_fired

  - name: under MIG a workload's utilization is not known, which is not idle
    interval: 1m
    input_series:
      - {series: 'gpumemd_workload_gpu_memory_bytes{gpu="0", pod="server"}', values: 38e9+0x240}
      - {series: 'gpumemd_workload_pool_reserved_bytes{gpu="0", pod="server"}', values: 37e9+0x240}
      - {series: 'gpumemd_workload_pool_used_bytes{gpu="0", pod="server"}', values: 5e9+0x240}
    promql_expr_test: *nothing_ever_fired

  - name: a sidecar has no NVML, and a restarted daemon serves an old OOM and an old Xid again
    interval: 1m
    input_series:
      - {series: 'gpumemd_nvml_up{job="gpumemd-sidecar"}', values: 0+0x240}
      - {series: 'up{job="gpumemd"}', values: 1+0x59 0 0 1+0x178}
      - {series: 'gpumemd_workload_last_oom_timestamp_seconds{outcome="fatal"}', values: -900+0x59 stale _ -900+0x178}
      - {series: 'gpumemd_last_xid_timestamp_seconds{kind="hardware"}', values: -900+0x59 stale _ -900+0x178}
    promql_expr_test: *nothing_ever_fired

  - name: page cache fills a GB200, beside a job of 10 GB
    interval: 1m
    input_series:
      - *capacity
      - {series: 'gpumemd_gpu_info{gpu="0", name="NVIDIA GB200"}', values: 1+0x240}
      - &used {series: 'gpumemd_gpu_memory_used_bytes{gpu="0"}', values: 10e9+1e9x68 78e9+0x171}
      - &peak {series: 'gpumemd_gpu_memory_peak_bytes{gpu="0"}', values: 10e9+1e9x68 79.5e9+0x171}
      - &free {series: 'gpumemd_gpu_memory_free_bytes{gpu="0"}', values: 70e9-1e9x68 2e9+0x171}
      - &cache {series: 'gpumemd_gpu_memory_unattributed_bytes{gpu="0"}', values: 0+1e9x68 68e9+0x171}
    promql_expr_test: *nothing_ever_fired

  - name: the same on a GPU of any name that is a NUMA node
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_info{gpu="0", name="NVIDIA Graphics Device", numa_node="true"}', values: 1+0x240}
      - *capacity
      - *used
      - *peak
      - *free
      - *cache
    promql_expr_test: *nothing_ever_fired
