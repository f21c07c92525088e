"""What has added up over the life of each process and job. It is saved, so that a restart loses none of it.

Times are Unix seconds. A place is the UUID of a GPU, or of a MIG instance.
"""

from dataclasses import dataclass, field

from gpumemd.model import HostMeasure, JobEnding, JobProcess, LastOom, Owner


@dataclass(kw_only=True)
class PlaceTally:
    """A process's or a job's figures in one place. `measured_seconds` are those with a known utilization."""

    gpu: int
    uuid: str | None = None
    mig_uuid: str | None = None
    capacity_bytes: int | None = None
    peak_bytes: int | None = None
    peak_live_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    overhead_bytes: int | None = None
    needed_bytes: int | None = None
    settled_need_bytes: int | None = None
    held_seconds: float = 0
    byte_seconds: float = 0
    measured_seconds: float = 0
    busy_seconds: float = 0
    idle_seconds: float = 0
    last_busy_after: float = 0  # So many of the held seconds.

    def count(self, seconds: float, size: int | None, utilization: float | None) -> None:
        self.held_seconds += seconds
        self.byte_seconds += seconds * (size or 0)
        if utilization is not None:
            self.measured_seconds += seconds
            self.busy_seconds += seconds * utilization
            self.idle_seconds += 0 if utilization else seconds
            self.last_busy_after = self.held_seconds if utilization else self.last_busy_after


@dataclass(kw_only=True)
class ProcessTally:
    key: str | None = None
    pid: int
    name: str | None = None
    owner: Owner
    job_id: str | None = None
    started_at: float | None = None
    first_seen_at: float
    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
    utilization_sum: float = 0
    utilization_count: int = 0
    idle_seconds: float = 0
    unwatched_seconds: float = 0
    places: dict[str, PlaceTally] = field(default_factory=dict)


@dataclass(kw_only=True)
class JobTally:
    key: str
    id: str
    can_resume: bool
    name: str | None = None
    named_by_bytes: int = 0
    owner: Owner
    started_at: float
    ended_at: float | None = None
    ended_unseen: bool = False  # Then `ended_at` is when it was last seen.
    ending: JobEnding | None = None
    exit_status: int | None = None
    process_count: int = 0
    processes: dict[str, JobProcess] = field(default_factory=dict)
    members: dict[str, int] = field(default_factory=dict)  # PIDs by key, to find it after a restart.
    incidents: list[str] = field(default_factory=list)
    places: dict[str, PlaceTally] = field(default_factory=dict)
    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
    host_limit_bytes: int | None = None
    host_measure: HostMeasure | None = None
    unwatched_seconds: float = 0


@dataclass(kw_only=True)
class Checkpoint:
    time: float
    processes: list[ProcessTally]
    jobs: list[JobTally]
    last_ooms: list[LastOom]
    last_xids: dict[str, dict[int, float]]
