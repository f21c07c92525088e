"""Which records a reader wants."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from gpumemd.model import Exit, Holder, Incident, Job, Owner, PeakOnGpu
from gpumemd.protocol import uuid_key
from gpumemd.snapshot import Gpu


class OnGpu(Protocol):
    """A record that says which GPU it is about. Some also have a `mig_uuid`."""

    @property
    def gpu(self) -> int | None: ...
    @property
    def uuid(self) -> str | None: ...


def uuids_of(places: Iterable[OnGpu]) -> set[str]:
    return {uuid_key(uuid) for each in places for uuid in (each.uuid, getattr(each, "mig_uuid", "")) if uuid}


def uuids_within(gpu: Gpu) -> frozenset[str]:
    """The card's own, and those of its MIG instances."""
    return frozenset(uuid_key(uuid) for uuid in (gpu.uuid, *(each.uuid for each in gpu.mig)) if uuid)


def places_of(ended: Exit) -> Iterable[OnGpu]:
    """An exit that 0.1 stored has only indexes."""
    return ended.peaks_by_gpu or [PeakOnGpu(gpu=index) for index in ended.gpus]


def affected(incident: Incident) -> tuple[Holder, ...]:
    """A fault of the GPU has no owner. It concerns everyone who was on that GPU."""
    return (incident.holders or ()) if incident.kind in ("xid", "gpu_lost") else ()


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What is None or empty does not narrow it. Any one of `uuids` will do, and a container ID's start.

    `job` is a job record's ID, a Slurm job's number or a pod's name.
    """

    gpu: int | None = None
    uuids: frozenset[str] = frozenset()
    pid: int | None = None
    owner: Owner = field(default_factory=Owner)
    job: str | None = None
    since: float | None = None
    until: float | None = None
    limit: int = 1000

    def matches(self, places: Iterable[OnGpu], pid: int | None, owner: Owner | None) -> bool:
        wanted, owner = self.owner, owner or Owner()
        return (
            self.is_on(places)
            and self.pid in (None, pid)
            and wanted.user in (None, owner.user)
            and wanted.namespace in (None, owner.namespace)
            and wanted.pod in (None, owner.pod)
            and wanted.container in (None, owner.container)
            and wanted.slurm_job in (None, owner.slurm_job)
            and (owner.container_id or "").startswith(wanted.container_id or "")
        )

    def is_on(self, places: Iterable[OnGpu]) -> bool:
        if self.uuids:
            return not self.uuids.isdisjoint(uuids_of(places))
        return self.gpu is None or any(place.gpu == self.gpu for place in places)

    def covers(self, time: float) -> bool:
        return (self.since is None or time >= self.since) and (self.until is None or time <= self.until)

    def wants_incident(self, incident: Incident) -> bool:
        concerned: tuple[Incident | Holder, ...] = (incident, *affected(incident))
        return self.covers(incident.time) and any(
            self.matches([incident], each.pid, each.owner) for each in concerned
        )

    def wants_exit(self, ended: Exit) -> bool:
        return self.covers(ended.ended_at) and self.matches(places_of(ended), ended.pid, ended.owner)

    def wants_job(self, job: Job) -> bool:
        """Any part of its life may fall between `since` and `until`."""
        return (
            self.job in (None, job.id, job.owner.slurm_job, job.owner.pod)
            and self.pid in (None, *(each.pid for each in job.processes))
            and self.matches(job.gpus, self.pid, job.owner)
            and (self.since is None or job.ended_at is None or job.ended_at >= self.since)
            and (self.until is None or job.started_at <= self.until)
        )
