"""One job, put together from its records on several nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gpumemd.accounting.job_wording import JOB_STATES
from gpumemd.cli.views.nodes import Answer, NoAnswer, node_data
from gpumemd.cli.views.remote import as_data
from gpumemd.model import Job, Owner


def state_of(job: Job) -> str:
    """Its key in `JOB_STATES`."""
    return "running" if job.running else job.ending or "ended"


def latest_first(records: Iterable[Answer[Job]]) -> list[Answer[Job]]:
    """The running ones by their start, and then the others by their end."""
    return sorted(
        records, key=lambda each: (not each.value.running, -(each.value.ended_at or each.value.started_at))
    )


def latest_job(records: Sequence[Answer[Job]]) -> list[Answer[Job]]:
    """The latest record and, if it is a Slurm job's, that job's latest on each other node.

    A pod is on one node, so one of its name elsewhere is another job.
    """
    latest, *others = latest_first(records)
    by_url = {latest.url: latest}
    for each in others:
        if latest.value.owner.slurm_job and each.value.owner.slurm_job == latest.value.owner.slurm_job:
            by_url.setdefault(each.url, each)
    return [each for each in records if by_url.get(each.url) is each]


@dataclass(frozen=True)
class WholeJob:
    """It has only the totals that are true. Nodes peak at different moments, so their peaks are not added."""

    parts: Sequence[Answer[Job]]
    unanswered: Sequence[NoAnswer] = ()

    @property
    def records(self) -> list[Job]:
        return [part.value for part in self.parts]

    @property
    def telling(self) -> Job:
        """The record whose state is the job's: one that runs, else the one that ended worst."""
        return min(self.records, key=lambda job: list(JOB_STATES).index(state_of(job)))

    @property
    def owner(self) -> Owner:
        """On a node where it never used its GPUs, its user is not known."""
        return max(self.records, key=lambda job: job.owner.user is not None).owner

    @property
    def name(self) -> str | None:
        return max(self.records, key=lambda job: job.peak_gpu_bytes or 0).name

    @property
    def started_at(self) -> float:
        return min(job.started_at for job in self.records)

    @property
    def ended_at(self) -> float | None:
        return None if self.telling.running else max(job.ended_at or 0 for job in self.records)

    @property
    def process_count(self) -> int:
        return sum(job.process_count for job in self.records)

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for job in self.records for rank in job.ranks})

    @property
    def gpu_hours(self) -> float:
        return round(sum(job.gpu_hours for job in self.records), 6)

    @property
    def gib_hours(self) -> float:
        return round(sum(job.gib_hours for job in self.records), 6)

    def data(self) -> dict[str, Any]:
        totals = {
            "name": self.name,
            "owner": as_data(self.owner),
            "running": self.telling.running,
            "started_at": self.started_at,
            "ended_at": self.ended_at,
            "ending": self.telling.ending,
            "exit_status": self.telling.exit_status,
            "process_count": self.process_count,
            "ranks": self.ranks,
            "gpu_hours": self.gpu_hours,
            "gib_hours": self.gib_hours,
            "nodes": list(map(node_data, self.parts)),
            "unanswered": list(map(asdict, self.unanswered)),
        }
        return {name: value for name, value in totals.items() if value is not None}
