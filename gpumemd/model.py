"""The frozen records that every view shows. None means "not known"; times are Unix seconds.

GPU capacity = driver-reserved + free + unattributed + sum of processes
process      = pool used + pool cached + outside pools
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from gpumemd.explanation import Explanation, JobInternals, Roles

HostMeasure = Literal["estimate", "working_set", "rss", "pss", "uss"]
"""A tree's memory with shared pages counted once, a cgroup's working set, or a sum over the processes."""

_LARGEST_REAL_PID = 2**22


def as_json(record: Any) -> dict[str, Any]:
    """What is not known is left out."""
    return asdict(
        record, dict_factory=lambda pairs: {name: value for name, value in pairs if value is not None}
    )


@dataclass(frozen=True, slots=True)
class Owner:
    """Whom a process belongs to."""

    user: str | None = None
    container_id: str | None = None
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    slurm_job: str | None = None

    def workload(self) -> "Owner":
        """The part that names the workload: a pod's container, else a Slurm job, a container, a user."""
        if self.pod:
            container_id = None if self.container else self.container_id
            return Owner(None, container_id, self.namespace, self.pod, self.container)
        if self.slurm_job:
            return Owner(user=self.user, slurm_job=self.slurm_job)
        if self.container_id:
            return Owner(container_id=self.container_id)
        return Owner(user=self.user)

    def __str__(self) -> str:
        if self.pod:
            return "pod " + "/".join(filter(None, (self.namespace, self.pod)))
        if self.slurm_job:
            return f"Slurm job {self.slurm_job}"
        if self.container_id:
            return f"container {self.container_id[:12]}"
        return f"user {self.user}" if self.user else "owner unknown"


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


XidKind = Literal["job", "hardware", "unknown"]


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


Cause = Literal[
    "neighbor", "own_growth", "leak", "outside_pools", "fragmentation", "too_large", "own_limit", "unknown"
]
OomOutcome = Literal["fatal", "caught", "inferred"]


@dataclass(frozen=True, slots=True, kw_only=True)
class LastOom:
    """When a workload last ran out of memory in this way. The cause `host_oom` has no GPU."""

    owner: Owner
    gpu: int | None = None
    cause: Cause | Literal["host_oom"]
    outcome: OomOutcome
    time: float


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


@dataclass(frozen=True, slots=True, kw_only=True)
class Series:
    """One figure over time: `bytes[i]` is its maximum in the second that begins at `start + i`."""

    kind: Literal["gpu", "process", "pool_reserved", "pool_used"]
    gpu: int | None = None
    uuid: str | None = None
    pid: int | None = None
    name: str | None = None
    owner: Owner | None = None
    client_id: str | None = None
    pool: str | None = None
    within: str | None = None
    start: int = 0
    bytes: list[int | None]
    simulated: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class PeakOnGpu:
    gpu: int
    uuid: str | None = None
    mig_uuid: str | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Exit:
    """A GPU process that ended. Its GPU peak is the peak of the sum over its GPUs."""

    pid: int
    name: str | None = None
    owner: Owner
    job_id: str | None = None
    gpus: tuple[int, ...]
    started_at: float | None = None
    first_seen_at: float
    ended_at: float
    peak_gpu_bytes: int | None = None
    peaks_by_gpu: tuple[PeakOnGpu, ...] | None = None
    peak_host_bytes: int | None = None
    exit_status: int | None = None
    mean_utilization_ratio: float | None = None
    unwatched_seconds: float | None = None
    simulated: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Holder:
    """A process on the GPU at the moment of an incident, and how much it grew in the minute before."""

    pid: int | None = None
    name: str | None = None
    rank: int | None = None
    owner: Owner
    role: Literal["victim", "culprit", "same_job"] | None = None
    memory_bytes: int | None = None
    growth_bytes: int | None = None
    grew_seconds_ago: int | None = None
    pool_reserved_bytes: int | None = None
    pool_used_bytes: int | None = None
    pool_limit_bytes: int | None = None


IncidentKind = Literal["oom", "suspected_oom", "xid", "gpu_lost", "host_oom"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    """Something that went wrong, `count` times from `time` to `last_time`. Its figures are the first's.

    `fatal` says whether the process ended of it. The sizes of a `host_oom` are of host memory.
    """

    id: str
    kind: IncidentKind
    inferred: bool = False
    fatal: bool | None = None
    time: float
    last_time: float
    count: int = 1
    gpu: int | None = None
    uuid: str | None = None
    mig_uuid: str | None = None
    pid: int | None = None
    name: str | None = None
    owner: Owner | None = None
    job_id: str | None = None
    cause: Cause = "unknown"
    culprit_pid: int | None = None
    verdict: str
    advice: str | None = None
    xid: int | None = None
    xid_kind: XidKind | None = None
    requested_bytes: int | None = None
    capacity_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    roles: Roles | None = None
    simulated: bool = False
    holders: tuple[Holder, ...] | None = None
    timeline: tuple[Series, ...] | None = None
    explanation: Explanation | None = None

    @property
    def internals(self) -> JobInternals | None:
        return self.explanation.private if self.explanation else None

    def for_everyone(self) -> "Incident":
        if self.simulated and (self.pid or 0) > _LARGEST_REAL_PID:  # The demo's jobs have no secrets.
            return self.for_its_user()
        return replace(self, explanation=self.explanation and replace(self.explanation, private=None))

    def for_its_user(self) -> "Incident":
        """With the advice that quotes the job."""
        return replace(self, advice=(self.internals and self.internals.advice) or self.advice)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobGpu:
    """A job on one GPU or MIG instance. `used` is false if it ran no kernel there.

    `needed_bytes` is its peak live memory and its overhead, and its peak where its pools are not known.
    """

    gpu: int
    uuid: str | None = None
    mig_uuid: str | None = None
    capacity_bytes: int | None = None
    peak_bytes: int | None = None
    peak_live_bytes: int | None = None
    needed_bytes: int | None = None
    mean_utilization_ratio: float | None = None
    held_seconds: float
    idle_seconds: float | None = None
    used: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobProcess:
    pid: int
    name: str | None = None
    rank: int | None = None
    running: bool
    exit_status: int | None = None
    peak_gpu_bytes: int | None = None


JobEnding = Literal["completed", "failed", "killed", "out_of_memory", "out_of_host_memory"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """What a job had on this node. Both peaks are peaks of sums. `incidents` are IDs.

    `unwatched_seconds` is the part of its life for which the daemon or its GPU was down.
    """

    id: str
    name: str | None = None
    owner: Owner
    running: bool
    started_at: float
    ended_at: float | None = None
    ending: JobEnding | None = None
    exit_status: int | None = None
    process_count: int
    ranks: tuple[int, ...] = ()
    processes: tuple[JobProcess, ...]
    incidents: tuple[str, ...]
    gpus: tuple[JobGpu, ...]
    peak_gpu_bytes: int | None = None
    mean_utilization_ratio: float | None = None
    gpu_hours: float
    gib_hours: float
    peak_host_bytes: int | None = None
    host_limit_bytes: int | None = None
    host_measure: HostMeasure | None = None
    unwatched_seconds: float | None = None
    summary: str
    simulated: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class TrimResult:
    """What a trim gave back: by the client's own pools, and by the driver's figure for its process."""

    client_id: str
    pid: int | None = None
    pool_released_bytes: int
    driver_released_bytes: int | None = None
