"""Narrows a snapshot to some users, jobs and GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpumemd.accounting.rows import ViewSnapshot, mig_places
from gpumemd.model import Owner
from gpumemd.protocol import uuid_key
from gpumemd.selection import OnGpu, uuids_of, uuids_within
from gpumemd.snapshot import Gpu


@dataclass(frozen=True)
class Narrowing:
    """Any one of the users will do, with any one of the jobs, on any one of the GPUs."""

    users: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = {"user": self.users, "job": self.jobs, "GPU": self.gpus}
        return ", ".join(f"{name} {' or '.join(values)}" for name, values in parts.items() if values)

    def __bool__(self) -> bool:
        return bool(self.users or self.jobs or self.gpus)

    def apply(self, snapshot: ViewSnapshot) -> ViewSnapshot:
        if not self:
            return snapshot
        uuids = self._uuids(snapshot.gpus)

        def is_on(places: Iterable[OnGpu]) -> bool:
            return not self.gpus or not uuids.isdisjoint(uuids_of(places))

        job_ids: dict[int | None, str | None] = {each.pid: each.job_id for each in snapshot.processes}
        processes = tuple(
            each for each in snapshot.processes if is_on(each.gpus) and self._wants(each.owner, each.job_id)
        )
        workloads = {each.owner.workload() for each in processes}
        return replace(
            snapshot,
            gpus=tuple(gpu for gpu in snapshot.gpus if not self.gpus or uuids & uuids_within(gpu)),
            rows=tuple(
                row for row in snapshot.rows or () if is_on([row]) and self._wants(row.owner, row.job_id)
            ),
            processes=processes,
            clients=tuple(
                each
                for each in snapshot.clients
                if is_on(each.pools) and self._wants(each.owner, job_ids.get(each.pid))
            ),
            workloads=tuple(each for each in snapshot.workloads if each.owner in workloads and is_on([each])),
            workload_totals=tuple(each for each in snapshot.workload_totals if each.owner in workloads),
        )

    def _wants(self, owner: Owner, job_id: str | None) -> bool:
        names = job_id, owner.slurm_job, owner.pod, f"{owner.namespace}/{owner.pod}"
        return (not self.users or owner.user in self.users) and (
            not self.jobs or any(job.lower() in names for job in self.jobs)
        )

    def _uuids(self, gpus: tuple[Gpu, ...]) -> set[str]:
        """A card stands for its MIG instances too."""
        wanted = {uuid_key(name) for name in self.gpus}
        wanted |= {uuid_key(uuid) for uuid, place in mig_places(gpus).items() if uuid and place in wanted}
        cards = (gpu for gpu in gpus if wanted & {str(gpu.gpu), uuid_key(gpu.uuid or "")})
        return wanted.union(*map(uuids_within, cards))
