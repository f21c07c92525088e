# Each alert fires, and not before its time. There is a sample a minute, and a GPU has 80e9 usable bytes.
rule_files: [../../../deploy/chart/rules/alerts.yml]
tests:
  - name: spikes between scrapes come close to the capacity
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_memory_capacity_bytes{instance="a", gpu="0"}', values: 80.5e9+0x30}
      - {series: 'gpumemd_gpu_memory_used_bytes{instance="a", gpu="0"}', values: 60e9+0x30}
      - {series: 'gpumemd_gpu_memory_free_bytes{instance="a", gpu="0"}', values: 20e9+0x30}
      - {series: 'gpumemd_gpu_memory_peak_bytes{instance="a", gpu="0"}', values: 78e9+0x30}
    alert_rule_test:
      - {alertname: GpuMemoryNearlyFull, eval_time: 14m}
      - alertname: GpuMemoryNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations:
              summary: GPU 0 of a keeps peaking at 97.5% of its memory.
              description: Find the workload that peaks on the node dashboard, and lower its batch size or move a neighbor.

  - name: a leak will fill GPU 0 after 150 minutes, and GPU 1 after four days
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_memory_used_bytes{instance="a", gpu="0"}', values: 20e9+4e8x90}
      - {series: 'gpumemd_gpu_memory_free_bytes{instance="a", gpu="0"}', values: 60e9-4e8x90}
      - {series: 'gpumemd_gpu_memory_used_bytes{instance="a", gpu="1"}', values: 20e9+1e7x90}
      - {series: 'gpumemd_gpu_memory_free_bytes{instance="a", gpu="1"}', values: 60e9-1e7x90}
    alert_rule_test:
      - {alertname: GpuMemoryFillingUp, eval_time: 55m}
      - alertname: GpuMemoryFillingUp
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations:
              summary: GPU 0 of a is on course to be full within two hours.
              description: Find the workload that grows on the node dashboard, and checkpoint or restart it before it fails.

  - name: the first OOM, on a node and in a sidecar that sees no GPU
    interval: 1m
    input_series:
      - {series: 'gpumemd_oom_events_total{instance="a", gpu="0"}', values: 0+0x4 1+0x20}
      - {series: 'gpumemd_oom_events_total{instance="research/trainer"}', values: 0+0x4 1+0x20}
    alert_rule_test:
      - {alertname: GpuOutOfMemory, eval_time: 4m}
      - alertname: GpuOutOfMemory
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations:
              summary: A job ran out of memory on GPU 0 of a.
              description: &oom Run `gpumemd incidents` there for the cause, and for who held the memory.
          - exp_labels: {severity: warning, instance: research/trainer}
            exp_annotations:
              summary: A job ran out of memory on research/trainer.
              description: *oom
      - {alertname: GpuOutOfMemory, eval_time: 20m}

  - name: a forgotten notebook, beside one that is small and one that ran a cell
    interval: 1m
    input_series:
      - {series: 'gpumemd_workload_gpu_memory_bytes{instance="a", gpu="0", pod="forgotten"}', values: 21474836480+0x130}
      - {series: 'gpumemd_workload_gpu_utilization_ratio{instance="a", gpu="0", pod="forgotten"}', values: 0+0x130}
      - {series: 'gpumemd_workload_gpu_memory_bytes{instance="a", gpu="0", pod="small"}', values: 1e9+0x130}
      - {series: 'gpumemd_workload_gpu_utilization_ratio{instance="a", gpu="0", pod="small"}', values: 0+0x130}
      - {series: 'gpumemd_workload_gpu_memory_bytes{instance="a", gpu="0", pod="used"}', values: 20e9+0x130}
      - {series: 'gpumemd_workload_gpu_utilization_ratio{instance="a", gpu="0", pod="used"}', values: 0+0x60 0.02 0+0x70}
    alert_rule_test:
      - {alertname: GpuMemoryHeldIdle, eval_time: 119m}
      - alertname: GpuMemoryHeldIdle
        eval_time: 121m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, gpu: "0", pod: forgotten}
            exp_annotations:
              summary: forgotten holds 20GiB of GPU 0 of a, and has been idle for two hours.
              description: Ask its owner to end it. It is often a forgotten notebook or a hung job.

  - name: a job that does little keeps 30 GiB of cache
    interval: 1m
    input_series:
      - {series: 'gpumemd_workload_pool_reserved_bytes{instance="a", gpu="0", slurm_job="42"}', values: 34359738368+0x70}
      - {series: 'gpumemd_workload_pool_used_bytes{instance="a", gpu="0", slurm_job="42"}', values: 2147483648+0x70}
      - {series: 'gpumemd_workload_gpu_utilization_ratio{instance="a", gpu="0", slurm_job="42"}', values: 0.03+0x70}
    alert_rule_test:
      - {alertname: GpuMemoryMostlyCached, eval_time: 59m}
      - alertname: GpuMemoryMostlyCached
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, gpu: "0", slurm_job: "42"}
            exp_annotations:
              summary: 42 does little, and only caches 30GiB of GPU 0 of a.
              description: Free the cache with `gpumemd trim` if the job allows it, or ask its owner to.

  - name: node a loses a GPU, and node b its driver, which is one alert and not one for each GPU
    interval: 1m
    input_series:
      - {series: 'gpumemd_nvml_up{instance="a"}', values: 1+0x10}
      - {series: 'gpumemd_gpu_up{instance="a", gpu="0", uuid="GPU-a"}', values: 1 0+0x9}
      - {series: 'gpumemd_nvml_up{instance="b"}', values: 1 0+0x9}
      - {series: 'gpumemd_gpu_up{instance="b", gpu="0", uuid="GPU-b"}', values: 1 0+0x9}
    alert_rule_test:
      - {alertname: GpuDown, eval_time: 2m}
      - alertname: GpuDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: GPU-a}
            exp_annotations:
              summary: GPU 0 of a does not answer.
              description: Look for an Xid in the kernel's log, then drain the node and reset the GPU or reboot.
      - {alertname: GpuDriverDown, eval_time: 5m}
      - alertname: GpuDriverDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations:
              summary: NVML cannot be started on b.
              description: The daemon's log has the cause. After a driver upgrade, reload the kernel module or reboot.

  - name: an Xid error passes
    interval: 1m
    input_series:
      - {series: 'gpumemd_xid_events_total{instance="a", gpu="0"}', values: 0+0x4 1+0x20}
    alert_rule_test:
      - {alertname: GpuXidError, eval_time: 4m}
      - alertname: GpuXidError
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations:
              summary: GPU 0 of a raised an Xid error.
              description: Run `gpumemd incidents` there for the code, which tells a job's fault from the hardware's.
      - {alertname: GpuXidError, eval_time: 20m}

  - name: sampling stops on node a, while b only has a wrong clock and c has no driver
    interval: 1m
    input_series:
      - {series: 'gpumemd_nvml_up{instance="a"}', values: 1+0x20}
      - {series: 'gpumemd_last_sample_timestamp_seconds{instance="a"}', values: 0+60x5 300+0x15}
      - {series: 'gpumemd_nvml_up{instance="b"}', values: 1+0x20}
      - {series: 'gpumemd_last_sample_timestamp_seconds{instance="b"}', values: -3600+60x20}
      - {series: 'gpumemd_nvml_up{instance="c"}', values: 0+0x20}
      - {series: 'gpumemd_last_sample_timestamp_seconds{instance="c"}', values: 0+0x20}
    alert_rule_test:
      - {alertname: GpumemdSamplesStale, eval_time: 9m}
      - alertname: GpumemdSamplesStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: gpumemd on a answers, but takes no new samples.
              description: Read the daemon's log. If nvidia-smi hangs too, the driver is stuck and the node needs a reboot.

  - name: the daemon is away, and so is another job's target
    interval: 1m
    input_series:
      - {series: 'up{job="gpumemd", instance="a"}', values: 1 0+0x9}
      - {series: 'up{job="node", instance="a"}', values: 1 0+0x9}
    alert_rule_test:
      - {alertname: GpumemdDown, eval_time: 5m}
      - alertname: GpumemdDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: gpumemd, instance: a}
            exp_annotations:
              summary: gpumemd on a cannot be scraped.
              description: See the error on Prometheus's targets page, and check that the daemon runs and listens there.

  - name: of three MIG instances, one swings near its size, one leaks and one is full but level
    interval: 1m
    input_series:
      - {series: 'gpumemd_mig_memory_capacity_bytes{instance="a", gpu="0", mig_uuid="MIG-swings"}', values: 10e9+0x40}
      - series: 'gpumemd_mig_memory_used_bytes{instance="a", gpu="0", mig_uuid="MIG-swings"}'
        values: 9.8e9 9e9 9e9 9.8e9 9e9 9e9 9.8e9 9e9 9e9 9.8e9 9e9 9e9 9.8e9 9e9 9e9 9.8e9 9e9+0x24
      - {series: 'gpumemd_mig_memory_capacity_bytes{instance="a", gpu="0", mig_uuid="MIG-leaks"}', values: 10e9+0x40}
      - {series: 'gpumemd_mig_memory_used_bytes{instance="a", gpu="0", mig_uuid="MIG-leaks"}', values: 1e9+1e8x40}
      - {series: 'gpumemd_mig_memory_capacity_bytes{instance="a", gpu="0", mig_uuid="MIG-level"}', values: 10e9+0x40}
      - {series: 'gpumemd_mig_memory_used_bytes{instance="a", gpu="0", mig_uuid="MIG-level"}', values: 0 9.9e9+0x39}
    alert_rule_test:
      - {alertname: GpuMigMemoryNearlyFull, eval_time: 15m}
      - alertname: GpuMigMemoryNearlyFull
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", mig_uuid: MIG-swings}
            exp_annotations:
              summary: MIG-swings on GPU 0 of a keeps peaking at 98% of its memory.
              description: Find its workload on the node dashboard, and lower its batch size or give it a larger instance.
      - {alertname: GpuMigMemoryFillingUp, eval_time: 30m}
      - alertname: GpuMigMemoryFillingUp
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", mig_uuid: MIG-leaks}
            exp_annotations:
              summary: MIG-leaks on GPU 0 of a is on course to be full within two hours.
              description: Find the workload that grows on the node dashboard, and checkpoint or restart it before it fails.

  - name: memory errors come while the daemon restarts, and a reset mends GPU 0 but not GPU 1
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_ecc_errors_total{instance="a", gpu="0", kind="corrected"}', values: 0+5x20}
      - {series: 'gpumemd_gpu_ecc_errors_total{instance="a", gpu="0", kind="uncorrected"}', values: 0 stale _ 2+0x9 0+0x7}
      - {series: 'gpumemd_gpu_row_remap_pending{instance="a", gpu="0"}', values: 0 stale _ 1+0x9 0+0x7}
      - {series: 'gpumemd_gpu_row_remap_failed{instance="a", gpu="0"}', values: 0+0x20}
      - {series: 'gpumemd_gpu_row_remap_pending{instance="a", gpu="1"}', values: 0 stale _ 1+0x17}
      - {series: 'gpumemd_gpu_row_remap_failed{instance="a", gpu="1"}', values: 0 stale _ 1+0x17}
    alert_rule_test:
      - {alertname: GpuUncorrectedEccErrors, eval_time: 0m}
      - alertname: GpuUncorrectedEccErrors
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", kind: uncorrected}
            exp_annotations:
              summary: GPU 0 of a has had memory errors that ECC could not correct (2).
              description: Drain the node and reset the GPU. If they come back, have it replaced.
      - {alertname: GpuUncorrectedEccErrors, eval_time: 15m}
      - alertname: GpuRowRemapPending
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations:
              summary: GPU 0 of a waits for a reset to replace a faulty row of its memory.
              description: Let its jobs end, stop gpumemd, and reset the GPU or reboot.
      - {alertname: GpuRowRemapPending, eval_time: 15m}
      - {alertname: GpuRowRemapFailed, eval_time: 0m}
      - alertname: GpuRowRemapFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "1"}
            exp_annotations:
              summary: GPU 1 of a could not replace a faulty row of its memory.
              description: A reset does not mend this. Drain the node and have the GPU replaced.

  - name: on a GH200 a job's own leak still counts, beside 10 GB of page cache
    interval: 1m
    input_series:
      - {series: 'gpumemd_gpu_info{instance="a", gpu="0", uuid="GPU-a", name="NVIDIA GH200 480GB"}', values: 1+0x40}
      - {series: 'gpumemd_gpu_memory_used_bytes{instance="a", gpu="0", uuid="GPU-a"}', values: 20e9+1e9x40}
      - {series: 'gpumemd_gpu_memory_free_bytes{instance="a", gpu="0", uuid="GPU-a"}', values: 60e9-1e9x40}
      - {series: 'gpumemd_gpu_memory_unattributed_bytes{instance="a", gpu="0", uuid="GPU-a"}', values: 10e9+0x40}
    alert_rule_test:
      - alertname: GpuMemoryFillingUp
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", uuid: GPU-a}
            exp_annotations:
              summary: GPU 0 of a is on course to be full within two hours.
              description: Find the workload that grows on the node dashboard, and checkpoint or restart it before it fails.
