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

  - name: OOMs whose series begin with them, as after a restart, and a sidecar that then goes with its pod
    interval: 1m
    input_series:
      - series: 'gpumemd_workload_last_oom_timestamp_seconds{instance="a", gpu="0", slurm_job="42", user="u1", cause="leak", outcome="fatal"}'
        values: _x5 290+0x20
      - series: 'gpumemd_workload_last_oom_timestamp_seconds{instance="a", gpu="1", user="u2", cause="neighbor", outcome="inferred"}'
        values: _x5 290+0x20
      - series: 'gpumemd_workload_last_oom_timestamp_seconds{instance="a", gpu="1", user="u3", cause="too_large", outcome="caught"}'
        values: _x5 290+0x20
      - series: 'gpumemd_workload_last_oom_timestamp_seconds{instance="ml/llm", namespace="ml", pod="llm", cause="host_oom", outcome="fatal"}'
        values: _x5 290 stale
    alert_rule_test:
      - {alertname: GpuOutOfMemory, eval_time: 4m}
      - alertname: GpuOutOfMemory
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", slurm_job: "42", user: u1, cause: leak, outcome: fatal}
            exp_annotations:
              summary: "42 ran out of memory on GPU 0 of a (cause: leak)."
              description: &oom Run `gpumemd incidents` there for who held the memory, and for what to change.
          - exp_labels: {severity: warning, instance: a, gpu: "1", user: u2, cause: neighbor, outcome: inferred}
            exp_annotations:
              summary: "u2 probably ran out of memory on GPU 1 of a (cause: neighbor)."
              description: *oom
          - exp_labels: {severity: warning, instance: ml/llm, namespace: ml, pod: llm, cause: host_oom, outcome: fatal}
            exp_annotations:
              summary: "llm ran out of host memory on ml/llm (cause: host_oom)."
              description: *oom
      - {alertname: GpuOutOfMemory, eval_time: 15m}

  - name: one job is near its host limit, one only touches it, and one has none
    interval: 1m
    input_series:
      - {series: 'gpumemd_workload_host_memory_bytes{instance="a", pod="near"}', values: 95e9+0x10}
      - {series: 'gpumemd_workload_host_memory_limit_bytes{instance="a", pod="near"}', values: 100e9+0x10}
      - {series: 'gpumemd_workload_host_memory_bytes{instance="a", pod="loads"}', values: 95e9 95e9 50e9+0x8}
      - {series: 'gpumemd_workload_host_memory_limit_bytes{instance="a", pod="loads"}', values: 100e9+0x10}
      - {series: 'gpumemd_workload_host_memory_bytes{instance="a", pod="unlimited"}', values: 900e9+0x10}
    alert_rule_test:
      - {alertname: GpuJobNearHostMemoryLimit, eval_time: 4m}
      - alertname: GpuJobNearHostMemoryLimit
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pod: near}
            exp_annotations:
              summary: near on a has 95% of the host memory that it may use.
              description: Raise its limit or lower its number of data loader workers, before the kernel kills it.

  - name: a forgotten notebook over two restarts, beside one that is small and one that runs a cell
    interval: 1m
    input_series:
      - series: 'gpumemd_workload_gpu_memory_idle_bytes{instance="a", gpu="0", pod="forgotten"}'
        values: 0+0x14 21474836480+0x84 stale _ 21474836480+0x22 stale _ 21474836480+0x4
      - series: 'gpumemd_workload_gpu_memory_idle_seconds{instance="a", gpu="0", pod="forgotten"}'
        values: _x15 900+60x84 stale _ 6120+60x22 stale _ 7620+60x4
      - {series: 'gpumemd_workload_gpu_memory_idle_bytes{instance="a", gpu="0", pod="small"}', values: 1e9+0x130}
      - {series: 'gpumemd_workload_gpu_memory_idle_seconds{instance="a", gpu="0", pod="small"}', values: 900+60x130}
      - {series: 'gpumemd_workload_gpu_memory_idle_bytes{instance="a", gpu="0", pod="used"}', values: 20e9+0x100 0+0x14 20e9+0x15}
      - {series: 'gpumemd_workload_gpu_memory_idle_seconds{instance="a", gpu="0", pod="used"}', values: 900+60x100 stale _x14 900+60x15}
    alert_rule_test:
      - {alertname: GpuMemoryHeldIdle, eval_time: 119m}
      - alertname: GpuMemoryHeldIdle
        eval_time: 120m
        exp_alerts: &forgotten
          - exp_labels: {severity: info, instance: a, gpu: "0", pod: forgotten}
            exp_annotations:
              summary: forgotten holds 20GiB of GPU 0 of a, and has been idle for two hours.
              description: Ask its owner to end it. It is often a forgotten notebook or a hung job.
      - {alertname: GpuMemoryHeldIdle, eval_time: 126m, exp_alerts: *forgotten}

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

  - name: Xids of each kind come and pass
    interval: 1m
    input_series:
      - {series: 'gpumemd_last_xid_timestamp_seconds{instance="a", gpu="0", code="13", kind="job", meaning="a fault"}', values: _x5 290+0x20}
      - {series: 'gpumemd_last_xid_timestamp_seconds{instance="a", gpu="0", code="79", kind="hardware", meaning="gone"}', values: _x5 290+0x20}
      - {series: 'gpumemd_last_xid_timestamp_seconds{instance="a", gpu="0", code="63", kind="hardware", meaning="a bad row"}', values: _x5 290+0x20}
      - {series: 'gpumemd_last_xid_timestamp_seconds{instance="a", gpu="0", code="999", kind="unknown", meaning="new"}', values: _x5 290+0x20}
    alert_rule_test:
      - {alertname: GpuXidError, eval_time: 4m}
      - alertname: GpuXidError
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", code: "13", kind: job, meaning: a fault}
            exp_annotations:
              summary: "GPU 0 of a raised Xid 13: a fault."
              description: This points at a job, not at the hardware. `gpumemd incidents` there shows who was on the GPU.
          - exp_labels: {severity: critical, instance: a, gpu: "0", code: "79", kind: hardware, meaning: gone}
            exp_annotations:
              summary: "GPU 0 of a raised Xid 79: gone."
              description: This points at the hardware. Drain the node and reset the GPU, and have it checked if that recurs.
          - exp_labels: {severity: warning, instance: a, gpu: "0", code: "63", kind: hardware, meaning: a bad row}
            exp_annotations:
              summary: "GPU 0 of a raised Xid 63: a bad row."
              description: >-
                This points at the hardware. Reset the GPU when its jobs have ended.
                `gpumemd incidents` there shows who was on the GPU.
          - exp_labels: {severity: warning, instance: a, gpu: "0", code: "999", kind: unknown, meaning: new}
            exp_annotations:
              summary: "GPU 0 of a raised Xid 999: new."
              description: "`gpumemd incidents` there shows who was on the GPU."
      - {alertname: GpuXidError, eval_time: 15m}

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
      - {series: 'gpumemd_mig_info{instance="a", gpu="0", mig_uuid="MIG-swings", profile="1g.10gb"}', values: 1+0x40}
      - {series: 'gpumemd_mig_info{instance="a", gpu="0", mig_uuid="MIG-leaks"}', values: 1+0x40}
      - {series: 'gpumemd_mig_info{instance="a", gpu="0", mig_uuid="MIG-level", profile="1g.10gb"}', values: 1+0x40}
    alert_rule_test:
      - {alertname: GpuMigMemoryNearlyFull, eval_time: 15m}
      - alertname: GpuMigMemoryNearlyFull
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", mig_uuid: MIG-swings, profile: 1g.10gb}
            exp_annotations:
              summary: MIG-swings (1g.10gb) on GPU 0 of a keeps peaking at 98% of its memory.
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
