"""The frozen records of what has happened, and to whom. None means "not known"; times are Unix seconds."""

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


XidKind = Literal["job", "hardware", "unknown"]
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
