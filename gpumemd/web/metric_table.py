"""Every metric, once. /metrics and docs/metrics.md are both made from this table."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from gpumemd.snapshot import Holding

PREFIX = "gpumemd_"


class Metric(NamedTuple):
    """`source` is an attribute of the scope's record, or a function of it. A dict is split by label `by`."""

    name: str
    source: str | Callable[[Any], Any]
    help: str
    by: str | None = None

    @property
    def type(self) -> Literal["counter", "gauge"]:
        return "counter" if self.name.endswith("_total") else "gauge"


class Group(NamedTuple):
    """The metrics of one scope, which is a method of `scopes.Scopes` that gives records with labels."""

    scope: str
    labels: str
    metrics: list[Metric]


def _one(_: object) -> int:
    return 1


def _growth_per_second(holding: Holding) -> float | None:
    per_minute = holding.growth_bytes_per_minute
    return None if per_minute is None else round(per_minute / 60)


# fmt: off
TABLE = [
    Group("node", "", [
        Metric("nvml_up", "nvml_up", "Whether NVML could be started."),
        Metric("store_up", "store_up", "Whether incidents, exits and jobs are being written to disk."),
        Metric("simulated", "simulated", "1 if the GPUs and processes are made up, as with --demo."),
        Metric("last_sample_timestamp_seconds", "sampled_at", "When NVML was last sampled."),
        Metric("watcher_longest_gap_seconds", "watcher_longest_gap_seconds",
               "The longest time in the peak window for which GPU memory went unwatched."),
        Metric("host_memory_capacity_bytes", "host.capacity_bytes", "The host's memory."),
        Metric("host_memory_available_bytes", "host.available_bytes", "Host memory available for new work."),
    ]),
    Group("cap", "", [
        Metric("omitted_pids", int, "Processes whose per-PID series --max-pids left out."),
    ]),
    Group("build", "version, driver_version", [
        Metric("build_info", _one, "The versions of gpumemd and the driver."),
    ]),
    Group("gpu_info", "gpu, uuid, name, pci_bus_id, unified, numa_node", [
        Metric("gpu_info", _one,
               "A GPU's model and address. A unified GPU shares the host's memory. "
               "On a NUMA node, used memory includes page cache."),
    ]),
    Group("gpus", "gpu, uuid", [
        Metric("gpu_up", "up", "Whether the GPU answers."),
        Metric("gpu_memory_capacity_bytes", "memory.capacity_bytes", "Driver-reserved + used + free."),
        Metric("gpu_memory_used_bytes", "memory.used_bytes", "Memory in use, as nvidia-smi shows it."),
        Metric("gpu_memory_free_bytes", "memory.free_bytes", "Memory that can be allocated."),
        Metric("gpu_memory_driver_reserved_bytes", "memory.driver_reserved_bytes", "What the driver keeps."),
        Metric("gpu_memory_unattributed_bytes", "memory.unattributed_bytes", "Used, by no listed process."),
        Metric("gpu_memory_peak_bytes", "memory.peak_bytes", "The most memory in use in the peak window."),
        Metric("gpu_utilization_ratio", "sensors.utilization_ratio", "Share of time in which a kernel ran."),
        Metric("gpu_temperature_celsius", "sensors.temperature_celsius", "Temperature of the die."),
        Metric("gpu_power_watts", "sensors.power_watts", "Power draw."),
        Metric("gpu_power_limit_watts", "sensors.power_limit_watts", "The enforced power limit."),
        Metric("gpu_energy_joules_total", "sensors.energy_joules", "Energy since the driver was loaded."),
        Metric("gpu_sm_clock_hertz", "sensors.sm_clock_hertz", "SM clock."),
        Metric("gpu_memory_clock_hertz", "sensors.memory_clock_hertz", "Memory clock."),
        Metric("gpu_throttled", "sensors.throttled", "Whether this reason holds the clocks down.", "reason"),
        Metric("gpu_ecc_errors_total", "sensors.ecc_errors", "ECC errors since the driver loaded.", "kind"),
        Metric("gpu_remapped_rows", "sensors.remapped_rows", "Memory rows replaced after errors.", "kind"),
        Metric("gpu_row_remap_pending", "sensors.row_remap_pending", "Whether a remap waits for a reset."),
        Metric("gpu_row_remap_failed", "sensors.row_remap_failed", "Whether a remap has failed."),
        Metric("gpu_sm_activity_ratio", "sensors.sm_activity_ratio", "Share of SMs that were busy (GPM)."),
        Metric("gpu_tensor_activity_ratio", "sensors.tensor_activity_ratio", "Tensor core activity (GPM)."),
        Metric("gpu_dram_activity_ratio", "sensors.dram_activity_ratio", "Share of DRAM bandwidth (GPM)."),
        Metric("gpu_pcie_transmit_bytes_per_second", "sensors.pcie_transmit_bytes_per_second",
               "PCIe traffic from the GPU (GPM)."),
        Metric("gpu_pcie_receive_bytes_per_second", "sensors.pcie_receive_bytes_per_second",
               "PCIe traffic to the GPU (GPM)."),
        Metric("gpu_nvlink_transmit_bytes_per_second", "sensors.nvlink_transmit_bytes_per_second",
               "NVLink traffic from the GPU (GPM)."),
        Metric("gpu_nvlink_receive_bytes_per_second", "sensors.nvlink_receive_bytes_per_second",
               "NVLink traffic to the GPU (GPM)."),
        Metric("xid_events_total", "xid_events", "Xid errors since the daemon started."),
    ]),
    Group("last_xids", "gpu, uuid, code, kind, meaning", [
        Metric("last_xid_timestamp_seconds", "time",
               "When this Xid last came. Its kind is what it points at: job, hardware or unknown."),
    ]),
    Group("ooms", "gpu, uuid", [
        Metric("oom_events_total", int,
               "Failed allocations that clients reported. Unlabelled for GPUs that the daemon cannot see."),
    ]),
    Group("mig_info", "gpu, uuid, mig_uuid, profile", [
        Metric("mig_info", _one, "A MIG instance's profile."),
    ]),
    Group("mig", "gpu, uuid, mig_uuid", [
        Metric("mig_memory_capacity_bytes", "capacity_bytes", "A MIG instance's memory."),
        Metric("mig_memory_used_bytes", "used_bytes", "Memory in use in a MIG instance."),
    ]),
    Group("workloads", "gpu, owner", [
        Metric("workload_gpu_memory_bytes", "memory_bytes", "GPU memory of a workload's processes."),
        Metric("workload_gpu_memory_peak_bytes", "peak_bytes",
               "The peak of that sum in the window. It outlasts the processes by one window."),
        Metric("workload_gpu_utilization_ratio", "utilization_ratio", "Its processes' utilization, summed."),
        Metric("workload_pool_reserved_bytes", "pool_reserved_bytes", "Held by its top-level pools."),
        Metric("workload_pool_used_bytes", "pool_used_bytes", "Live in its top-level pools."),
        Metric("workload_gpu_memory_idle_bytes", "idle_memory_bytes",
               "Held by those of its processes that have run no kernel for --idle-after."),
        Metric("workload_gpu_memory_idle_seconds", "idle_memory_seconds",
               "For how long the largest of those idle processes has run no kernel."),
        Metric("workload_gpu_held_seconds_total", "held_seconds", "Time with a process on the GPU."),
        Metric("workload_gpu_busy_seconds_total", "busy_seconds", "Time in which its kernels ran."),
        Metric("workload_gpu_memory_byte_seconds_total", "byte_seconds", "Its GPU memory, summed over time."),
    ]),
    Group("workload_totals", "owner", [
        Metric("workload_all_gpus_memory_peak_bytes", "gpu_memory_peak_bytes",
               "The most that a workload held at once on all of the node's GPUs, in the window."),
        Metric("workload_idle_seconds", "idle_seconds",
               "For how long none of its processes has run a kernel."),
        Metric("workload_host_memory_bytes", "host_memory_bytes",
               "Its jobs' host memory, with their workers, and with shared pages counted once."),
        Metric("workload_host_memory_limit_bytes", "host_limit_bytes", "The limit of their cgroups."),
    ]),
    Group("allocated_gpus", "gpu, slurm_job, user", [
        Metric("workload_gpu_allocated", _one, "A GPU that a Slurm job was given, by --job-mapping-dir."),
        Metric("workload_gpu_unused", "unused", "Whether the job holds no memory on it now."),
        Metric("workload_gpu_never_used", "never_used", "Whether the job has yet to hold memory on it."),
    ]),
    Group("last_ooms", "gpu, owner, cause, outcome", [
        Metric("workload_last_oom_timestamp_seconds", "time",
               "When a workload last ran out of memory in this way, for six hours. "
               "The outcome is fatal, caught or inferred."),
    ]),
    Group("process_info", "pid, name, owner", [
        Metric("process_info", _one, "A GPU process's name and owner."),
    ]),
    Group("holdings", "gpu, pid, mig_uuid", [
        Metric("process_gpu_memory_bytes", "memory_bytes", "A process's GPU memory, as nvidia-smi shows it."),
        Metric("process_gpu_memory_peak_bytes", "peak_bytes", "Its peak in the window."),
        Metric("process_gpu_memory_outside_pools_bytes", "outside_pools_bytes",
               "The part outside its reported pools: context, libraries, plain allocations."),
        Metric("process_gpu_utilization_ratio", "utilization_ratio", "Share of time that its kernels ran."),
        Metric("process_gpu_memory_growth_bytes_per_second", _growth_per_second,
               "Steady growth of the floor of its live memory. 0 for a sawtooth or a model's loading."),
    ]),
    Group("processes", "pid", [
        Metric("process_idle_seconds", "idle_seconds", "For how long it has run no kernel on any GPU."),
        Metric("process_host_rss_bytes", "host_rss_bytes", "A GPU process's resident host memory."),
        Metric("process_host_pss_bytes", "host_pss_bytes", "Its proportional set size, with --pss."),
        Metric("process_host_uss_bytes", "host_uss_bytes", "Its unique set size, with --pss."),
    ]),
    Group("pools", "client, client_id, pool, gpu, pid, within", [
        Metric("pool_reserved_bytes", "reserved_bytes", "What a pool holds: live + cached."),
        Metric("pool_used_bytes", "used_bytes", "What is live in a pool."),
        Metric("pool_used_peak_bytes", "used_peak_bytes", "The most that was live in the window."),
        Metric("pool_limit_bytes", "limit_bytes", "The most that a pool may hold."),
        Metric("pool_failed_allocations_total", "failed_allocations", "Allocations that failed."),
        Metric("pool_retried_allocations_total", "retried_allocations",
               "Allocations that were tried again after emptying the cache."),
    ]),
    Group("clients", "client, client_id", [
        Metric("client_memory_bytes", "counters", "A client's memory counters.", "kind"),
    ]),
]
# fmt: on


def as_markdown() -> str:
    """The table in docs/metrics.md."""
    rows = [
        f"| `{metric.name}` | {', '.join(filter(None, (group.labels, metric.by)))} | {metric.help} |"
        for group in TABLE
        for metric in group.metrics
    ]
    return "\n".join(["| Metric | Labels | Meaning |", "|---|---|---|", *rows]) + "\n"
