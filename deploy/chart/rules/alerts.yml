# These use no per-PID series, so they also work with `--max-pids 0`.
# A server that preallocates its pool is nearly full and mostly cached by design, and must fire none of them.
groups:
  - name: gpumemd-memory
    rules:
      # On GH200 and GB200, page cache counts as used. No process holds it, so there the unattributed bytes are left out.
      # A driver that does not say that a GPU is a NUMA node leaves only its name to go by.
      # The jump of a server's start leaves the 5 minute range long before `for` is over.
      - alert: GpuMemoryNearlyFull
        expr: |
          max_over_time(gpumemd_gpu_memory_peak_bytes[5m])
            / (gpumemd_gpu_memory_used_bytes + gpumemd_gpu_memory_free_bytes) > 0.95
          and
          max_over_time(gpumemd_gpu_memory_peak_bytes[5m]) - min_over_time(gpumemd_gpu_memory_used_bytes[5m])
            > 0.01 * gpumemd_gpu_memory_capacity_bytes
          unless (
            (max_over_time(gpumemd_gpu_memory_peak_bytes[5m]) - min_over_time(gpumemd_gpu_memory_unattributed_bytes[5m]))
              / (gpumemd_gpu_memory_used_bytes + gpumemd_gpu_memory_free_bytes) <= 0.95
              and on (instance, uuid) (gpumemd_gpu_info{numa_node="true"} or gpumemd_gpu_info{name=~".*G[HB][0-9]00.*"})
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} keeps peaking at {{ $value | humanizePercentage }} of its memory.
          description: Find the workload that peaks on the node dashboard, and lower its batch size or move a neighbor.

      # `for` is twice the range, so that only lasting growth counts, and one step or a model's loading does not.
      - alert: GpuMemoryFillingUp
        expr: |
          predict_linear(gpumemd_gpu_memory_used_bytes[15m], 2 * 3600)
            > gpumemd_gpu_memory_used_bytes + gpumemd_gpu_memory_free_bytes
          unless (
            predict_linear(gpumemd_gpu_memory_used_bytes[15m], 2 * 3600)
              - predict_linear(gpumemd_gpu_memory_unattributed_bytes[15m], 2 * 3600)
              <= gpumemd_gpu_memory_used_bytes + gpumemd_gpu_memory_free_bytes
              and on (instance, uuid) (gpumemd_gpu_info{numa_node="true"} or gpumemd_gpu_info{name=~".*G[HB][0-9]00.*"})
          )
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} is on course to be full within two hours.
          description: Find the workload that grows on the node dashboard, and checkpoint or restart it before it fails.

      # The same two for a MIG instance, which has no peak series and is full at its own size.
      - alert: GpuMigMemoryNearlyFull
        expr: |
          (
            max_over_time(gpumemd_mig_memory_used_bytes[5m]) / gpumemd_mig_memory_capacity_bytes > 0.95
            and
            max_over_time(gpumemd_mig_memory_used_bytes[5m]) - min_over_time(gpumemd_mig_memory_used_bytes[5m])
              > 0.01 * gpumemd_mig_memory_capacity_bytes
          ) * ignoring (profile) group_left (profile) gpumemd_mig_info
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.mig_uuid }}{{ with $labels.profile }} ({{ . }}){{ end }} on GPU {{ $labels.gpu }} of {{ $labels.instance }}
            keeps peaking at {{ $value | humanizePercentage }} of its memory.
          description: Find its workload on the node dashboard, and lower its batch size or give it a larger instance.

      - alert: GpuMigMemoryFillingUp
        expr: |
          (predict_linear(gpumemd_mig_memory_used_bytes[15m], 2 * 3600) > gpumemd_mig_memory_capacity_bytes)
            * ignoring (profile) group_left (profile) gpumemd_mig_info
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.mig_uuid }}{{ with $labels.profile }} ({{ . }}){{ end }} on GPU {{ $labels.gpu }} of {{ $labels.instance }}
            is on course to be full within two hours.
          description: Find the workload that grows on the node dashboard, and checkpoint or restart it before it fails.

      # A timestamp needs no earlier sample, as increase() does, so an OOM just after a restart fires too.
      # The range keeps the alert when the daemon goes away, as a sidecar does with its failed pod.
      - alert: GpuOutOfMemory
        expr: time() - max_over_time(gpumemd_workload_last_oom_timestamp_seconds{outcome!="caught"}[10m]) < 600
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.pod $labels.slurm_job $labels.container_id $labels.user "A job" }}
            {{ if eq $labels.outcome "inferred" }}probably {{ end }}ran out of
            {{ if eq $labels.cause "host_oom" }}host {{ end }}memory
            on {{ with $labels.gpu }}GPU {{ . }} of {{ end }}{{ $labels.instance }} (cause: {{ $labels.cause }}).
          description: Run `gpumemd incidents` there for who held the memory, and for what to change.

      - alert: GpuJobNearHostMemoryLimit
        expr: gpumemd_workload_host_memory_bytes / gpumemd_workload_host_memory_limit_bytes > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.pod $labels.slurm_job $labels.container_id $labels.user "A job" }}
            on {{ $labels.instance }} has {{ $value | humanizePercentage }} of the host memory that it may use.
          description: Raise its limit or lower its number of data loader workers, before the kernel kills it.

      # The daemon counts the two hours, and keeps the count over a restart. The ranges bridge its absence.
      - alert: GpuMemoryHeldIdle
        expr: |
          last_over_time(gpumemd_workload_gpu_memory_idle_bytes[5m]) > 4 * 2^30
          and
          last_over_time(gpumemd_workload_gpu_memory_idle_seconds[5m]) >= 2 * 3600
        labels:
          severity: info
        annotations:
          summary: >-
            {{ or $labels.pod $labels.slurm_job $labels.container_id $labels.user "A workload" }}
            holds {{ $value | humanize1024 }}B of GPU {{ $labels.gpu }} of {{ $labels.instance }}, and has been idle for two hours.
          description: Ask its owner to end it. It is often a forgotten notebook or a hung job.

      - alert: GpuMemoryMostlyCached
        expr: |
          gpumemd_workload_pool_reserved_bytes - max_over_time(gpumemd_workload_pool_used_bytes[30m]) > 8 * 2^30
          and
          max_over_time(gpumemd_workload_pool_used_bytes[30m]) < 0.5 * gpumemd_workload_pool_reserved_bytes
          and
          avg_over_time(gpumemd_workload_gpu_utilization_ratio[30m]) < 0.1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: >-
            {{ or $labels.pod $labels.slurm_job $labels.container_id $labels.user "A workload" }}
            does little, and only caches {{ $value | humanize1024 }}B of GPU {{ $labels.gpu }} of {{ $labels.instance }}.
          description: Free the cache with `gpumemd trim` if the job allows it, or ask its owner to.

  - name: gpumemd-health
    rules:
      - alert: GpuDown
        expr: gpumemd_gpu_up == 0 unless ignoring (gpu, uuid) gpumemd_nvml_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} does not answer.
          description: Look for an Xid in the kernel's log, then drain the node and reset the GPU or reboot.

      # A sidecar without access to the GPU has no NVML, and is meant to run that way.
      - alert: GpuDriverDown
        expr: gpumemd_nvml_up{job!="gpumemd-sidecar"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: NVML cannot be started on {{ $labels.instance }}.
          description: The daemon's log has the cause. After a driver upgrade, reload the kernel module or reboot.

      # Xids 63 and 92 are of the hardware, but the GPU goes on working.
      - alert: GpuXidError
        expr: time() - max_over_time(gpumemd_last_xid_timestamp_seconds{kind="hardware", code!~"63|92"}[10m]) < 600
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} raised Xid {{ $labels.code }}: {{ $labels.meaning }}."
          description: This points at the hardware. Drain the node and reset the GPU, and have it checked if that recurs.

      - alert: GpuXidError
        expr: |
          time() - max_over_time(gpumemd_last_xid_timestamp_seconds{kind!="hardware"}[10m]) < 600
          or
          time() - max_over_time(gpumemd_last_xid_timestamp_seconds{code=~"63|92"}[10m]) < 600
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} raised Xid {{ $labels.code }}: {{ $labels.meaning }}."
          description: >-
            {{ if eq $labels.kind "job" }}This points at a job, not at the hardware.
            {{ else if eq $labels.kind "hardware" }}This points at the hardware. Reset the GPU when its jobs have ended.
            {{ end }}`gpumemd incidents` there shows who was on the GPU.

      # The count is the driver's, and only a reset or a reload clears it. So an error while nobody watched fires too.
      - alert: GpuUncorrectedEccErrors
        expr: gpumemd_gpu_ecc_errors_total{kind="uncorrected"} > 0
        labels:
          severity: critical
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} has had memory errors that ECC could not correct ({{ $value }}).
          description: Drain the node and reset the GPU. If they come back, have it replaced.

      - alert: GpuRowRemapFailed
        expr: gpumemd_gpu_row_remap_failed == 1
        labels:
          severity: critical
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} could not replace a faulty row of its memory.
          description: A reset does not mend this. Drain the node and have the GPU replaced.

      - alert: GpuRowRemapPending
        expr: gpumemd_gpu_row_remap_pending == 1 unless gpumemd_gpu_row_remap_failed == 1
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} waits for a reset to replace a faulty row of its memory.
          description: Let its jobs end, stop gpumemd, and reset the GPU or reboot.

      # It asks whether the timestamp moves, not how old it is, so a node's wrong clock does not fire it.
      - alert: GpumemdSamplesStale
        expr: changes(gpumemd_last_sample_timestamp_seconds[3m]) == 0 and gpumemd_nvml_up == 1
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: gpumemd on {{ $labels.instance }} answers, but takes no new samples.
          description: Read the daemon's log. If nvidia-smi hangs too, the driver is stuck and the node needs a reboot.

      - alert: GpumemdDown
        expr: up{job="gpumemd"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: gpumemd on {{ $labels.instance }} cannot be scraped.
          description: See the error on Prometheus's targets page, and check that the daemon runs and listens there.
