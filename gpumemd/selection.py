from collections.abc import Collection
from dataclasses import dataclass, field

from gpumemd.model import Owner


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which records a reader wants. What is None does not narrow it; a container's ID may be cut short."""

    gpu: int | None = None
    uuid: str | None = None
    pid: int | None = None
    owner: Owner = field(default_factory=Owner)
    since: float | None = None
    until: float | None = None
    limit: int = 1000

    def matches(self, gpus: Collection[int | None], pid: int | None, owner: Owner | None) -> bool:
        wanted, owner = self.owner, owner or Owner()
        return (
            (self.gpu is None or self.gpu in gpus)
            and self.pid in (None, pid)
            and wanted.user in (None, owner.user)
            and wanted.namespace in (None, owner.namespace)
            and wanted.pod in (None, owner.pod)
            and wanted.container in (None, owner.container)
            and wanted.slurm_job in (None, owner.slurm_job)
            and (owner.container_id or "").startswith(wanted.container_id or "")
        )

    def covers(self, time: float) -> bool:
        return (self.since is None or time >= self.since) and (self.until is None or time <= self.until)
