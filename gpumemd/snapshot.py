"""The frozen records of a node at one moment. None means "not known"; times are Unix seconds.

GPU capacity = driver-reserved + free + unattributed + sum of processes
process      = pool used + pool cached + outside pools
"""

from dataclasses import dataclass
from typing import Literal

from gpumemd.model import LastOom, Owner, XidKind


@dataclass(frozen=True, slots=True)
class Sensors:
    """What a GPU reports besides its memory."""

    utilization_ratio: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    sm_clock_hertz: int | None = None
    memory_clock_hertz: int | None = None
    throttled: dict[str, bool] | None = None
    ecc_errors: dict[str, int] | None = None
    remapped_rows: dict[str, int] | None = None
    row_remap_pending: bool | None = None
    row_remap_failed: bool | None = None
    sm_activity_ratio: float | None = None
    tensor_activity_ratio: float | None = None
    dram_activity_ratio: float | None = None
    pcie_transmit_bytes_per_second: float | None = None
    pcie_receive_bytes_per_second: float | None = None
    nvlink_transmit_bytes_per_second: float | None = None
    nvlink_receive_bytes_per_second: float | None = None


@dataclass(frozen=True, slots=True)
class MigInstance:
    uuid: str
    capacity_bytes: int | None = None
    used_bytes: int | None = None
    profile: str | None = None


@dataclass(frozen=True, slots=True)
class GpuMemory:
    """One GPU's ledger. The processes' memory is live in a pool, cached in one, or `other_bytes`."""

    capacity_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    driver_reserved_bytes: int | None = None
    unattributed_bytes: int | None = None
    processes_bytes: int | None = None
    pool_used_bytes: int | None = None
    pool_cached_bytes: int | None = None
    other_bytes: int | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class LastXid:
    code: int
    kind: XidKind
    meaning: str
    time: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    """A GPU. `gpu` is nvidia-smi's index; `note` says why it is down or what cannot be attributed.

    On a `numa_node`, used memory includes page cache. `allocated_to` are Slurm jobs, by the site's mapping.
    """

    gpu: int
    uuid: str | None = None
    name: str | None = None
    pci_bus_id: str | None = None
    up: bool
    note: str | None = None
    unified: bool
    numa_node: bool = False
    memory: GpuMemory
    sensors: Sensors
    mig: tuple[MigInstance, ...]
    oom_events: int
    xid_events: int
    last_xids: tuple[LastXid, ...] = ()
    allocated_to: tuple[str, ...] = ()
    simulated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Holding:
    """What one process has on one GPU. Its growth is that of the floor of its live memory, where known."""

    gpu: int
    uuid: str | None = None
    mig_uuid: str | None = None
    memory_bytes: int | None = None
    peak_bytes: int | None = None
    utilization_ratio: float | None = None
    pool_used_bytes: int | None = None
    pool_cached_bytes: int | None = None
    outside_pools_bytes: int | None = None
    growth_bytes_per_minute: int | None = None
    seconds_until_full: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Process:
    """`worker` is true for a child of Python's multiprocessing, which is named after its parent's script."""

    pid: int
    name: str | None = None
    rank: int | None = None
    worker: bool | None = None
    owner: Owner
    job_id: str | None = None
    started_at: float | None = None
    idle_seconds: int | None = None
    gpu_memory_bytes: int | None = None
    host_rss_bytes: int | None = None
    host_pss_bytes: int | None = None
    host_uss_bytes: int | None = None
    gpus: tuple[Holding, ...]
    simulated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """An allocator's pool. With no `uuid` it is host memory; with no `gpu` the daemon cannot see its GPU."""

    name: str
    gpu: int | None = None
    uuid: str | None = None
    within: str | None = None
    reserved_bytes: int
    used_bytes: int
    used_peak_bytes: int | None = None
    reserved_peak_bytes: int | None = None
    graph_bytes: int | None = None
    limit_bytes: int | None = None
    failed_allocations: int | None = None
    retried_allocations: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolClient:
    """A program that reports its pools."""

    id: str
    name: str
    pid: int | None = None
    owner: Owner
    transport: Literal["socket", "http"]
    allow_trim: bool
    reported_at: float
    pools: tuple[Pool, ...]
    counters: dict[str, int]
    problems: tuple[str, ...] = ()
    simulated: bool


@dataclass(frozen=True, slots=True)
class Workload:
    """One owner's processes on one GPU. Its peak outlasts them by one window.

    `idle_memory_bytes` are held by its long-idle processes, the largest of which has `idle_memory_seconds`.
    """

    owner: Owner
    gpu: int | None = None
    uuid: str | None = None
    memory_bytes: int | None = None
    peak_bytes: int | None = None
    utilization_ratio: float | None = None
    pool_reserved_bytes: int | None = None
    pool_used_bytes: int | None = None
    idle_memory_bytes: int | None = None
    idle_memory_seconds: int | None = None
    held_seconds: float | None = None
    busy_seconds: float | None = None
    byte_seconds: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadTotal:
    """One owner's processes on all GPUs, and its jobs on the host. The peak is the peak of the sum.

    `idle_seconds` is for how long none of its processes has run a kernel.
    """

    owner: Owner
    gpu_memory_peak_bytes: int | None = None
    idle_seconds: int | None = None
    host_memory_bytes: int | None = None
    host_limit_bytes: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class AllocatedGpu:
    """A GPU that a Slurm job was given, whole or in part. It uses the GPU by holding memory there."""

    owner: Owner
    gpu: int
    unused: bool | None = None
    never_used: bool | None = None


@dataclass(frozen=True, slots=True)
class Host:
    capacity_bytes: int
    available_bytes: int
    name: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """The whole node at one moment. `note` says why NVML is down."""

    time: float
    sampled_at: float | None = None
    interval_seconds: float
    peak_window_seconds: float
    idle_after_seconds: float | None = None
    version: str
    simulated: bool
    nvml_up: bool
    note: str | None = None
    driver_version: str | None = None
    store_up: bool
    watcher_longest_gap_seconds: float | None = None
    oom_events_on_unknown_gpus: int
    host: Host
    gpus: tuple[Gpu, ...]
    processes: tuple[Process, ...]
    workloads: tuple[Workload, ...]
    workload_totals: tuple[WorkloadTotal, ...] = ()
    allocated_gpus: tuple[AllocatedGpu, ...] = ()
    last_ooms: tuple[LastOom, ...] = ()
    clients: tuple[PoolClient, ...]
