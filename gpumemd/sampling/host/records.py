"""What is known of the host's processes and jobs. `ProcessTable` keeps these fresh; others only read them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpumemd.model import HostMeasure, Owner
from gpumemd.sampling.readings import SharedMemory

NOBODY = Owner()


@dataclass(eq=False, kw_only=True)
class HostProcess:
    """`key` tells it from every other process that this host ever ran. `started` is monotonic."""

    pid: int
    key: str
    started: float
    name: str
    parent_pid: int | None = None
    uid: int | None = None
    rank: int | None = None
    worker: bool = False
    owner: Owner = NOBODY
    workload: Owner = NOBODY
    job: "HostJob | None" = None
    rss_bytes: int | None = None
    shared: SharedMemory | None = None
    peak_bytes: int | None = None  # In its job's measure, where the job's members are read one by one.
    exiting: bool = False
    ended: bool = False
    pid_is_reused: bool = False
    exit_status: int | None = None  # By the kernel.
    told_status: int | None = None  # By its agent, or by the `run` that started it.

    @property
    def status(self) -> int | None:
        return self.told_status if self.exit_status is None and self.ended else self.exit_status


class HostKill(NamedTuple):
    """Kills by the kernel's OOM killer. `inferred`: they were in a shared cgroup, and may be another's."""

    victim: HostProcess | None
    victims: int
    limit_bytes: int | None
    inferred: bool


@dataclass(eq=False)
class HostJob:
    """A job's side on the host. `departed` and `kills` are the news of the last refresh."""

    key: str
    measure: HostMeasure | None = "estimate"
    can_resume: bool = False  # A Slurm job or a container may come back to the GPUs after it seemed over.
    members: dict[int, HostProcess] = field(default_factory=dict)
    departed: list[HostProcess] = field(default_factory=list)
    kills: list[HostKill] = field(default_factory=list)
    memory_bytes: int | None = None
    limit_bytes: int | None = None
    ended: bool = False
