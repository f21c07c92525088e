"""Tells the engine which GPUs Slurm has given to which job, so that unused ones are on record too."""

import logging
import math
from collections.abc import Iterator
from functools import partial

from gpumemd.accounting.jobs import TrackedJob
from gpumemd.accounting.tracked import TrackedGpu, TrackedProcess
from gpumemd.model import Owner
from gpumemd.sampling.host.allocations import find_job_processes, read_allocations
from gpumemd.sampling.host.background import BackgroundReader, PendingRead
from gpumemd.watching.feeder import Feeder

log = logging.getLogger(__name__)

_SAMPLES_BETWEEN_SEARCHES = 10


class JobMapping:
    def __init__(self, directory: str, feeder: Feeder) -> None:
        self._directory, self._engine, self._table = directory, feeder.engine, feeder.table
        self._has_complained = False
        self._in_doubt: set[tuple[str, TrackedGpu]] = set()  # The job may have used the GPU unrecognised.
        self._background = BackgroundReader()
        self._search: PendingRead[dict[str, int]] | None = None
        self._searched_at = -math.inf

    def refresh(self) -> None:
        engine = self._engine
        given = dict.fromkeys(self._read())
        for gpu in engine.node.gpus:
            gpu.allocated_to = tuple(number for number, each in given if each is gpu)
        self._in_doubt = {pair for pair in given if pair in self._in_doubt or _hides_its_users(pair[1])}
        certain = (pair for pair in given if pair not in self._in_doubt)
        engine.jobs.allocate(
            [(self._table.job_of_slurm(number), Owner(slurm_job=number), gpu) for number, gpu in certain],
            engine.now,
        )
        jobs = {number: job for job in engine.jobs.running.values() if (number := job.tally.owner.slurm_job)}
        for number, job in jobs.items():
            self._correct_places(number, job)
        self._find_owners({number: job for number, job in jobs.items() if not job.host.members})

    def _read(self) -> Iterator[tuple[str, TrackedGpu]]:
        node = self._engine.node
        try:
            files, self._has_complained = read_allocations(self._directory), False
        except OSError as error:
            if not self._has_complained:
                log.warning("cannot read the job mapping in %s: %s", error.filename, error.strerror)
            files, self._has_complained = {}, True
        by_index = {str(gpu.index): gpu for gpu in node.gpus}
        for name, numbers in files.items():
            index, _, instance = name.partition(".")  # "1.3" is a MIG instance of GPU 1.
            gpu = by_index.get(index) if not instance or instance.isdecimal() else None
            if gpu := gpu or node.find_gpu(name):
                yield from ((number, gpu) for number in numbers)

    def _correct_places(self, number: str, job: TrackedJob) -> None:
        """An allocation is an empty place on the whole GPU, which must not read as unused if it was not."""
        places = job.tally.places
        for gpu in self._engine.node.gpus:
            whole = places.get(gpu.uuid or "")
            if whole and not whole.peak_bytes:
                part = next(
                    (each for each in places.values() if each.mig_uuid and each.uuid == gpu.uuid), None
                )
                if part:
                    part.held_seconds += whole.held_seconds
                if part or (number, gpu) in self._in_doubt:
                    del places[gpu.uuid or ""]

    def _find_owners(self, unseen: dict[str, TrackedJob]) -> None:
        """The mapping names no user, and a job that never opens a GPU is in no list of the driver."""
        now, pause = self._engine.now.monotonic, _SAMPLES_BETWEEN_SEARCHES * self._engine.options.interval
        if self._search and self._search.done:
            pids, self._search = self._search.value or {}, None
            for number in pids.keys() & unseen.keys():
                if (process := self._table.find(pids[number])) and process.owner.slurm_job == number:
                    tally = unseen[number].tally
                    tally.owner, tally.name = process.owner, tally.name or process.name
        elif unseen and not self._search and now > self._searched_at + pause:
            self._searched_at = now
            self._search = self._background.start(partial(find_job_processes, self._table.procfs))


def _hides_its_users(gpu: TrackedGpu) -> bool:
    is_unlisted = gpu.level is not None and gpu.level.processes is None
    return is_unlisted or any(_may_be_of_any_job(holding.process) for holding in gpu.holdings.values())


def _may_be_of_any_job(process: TrackedProcess) -> bool:
    """Its cgroup does not give a job's number, and it is none of root's services."""
    return not (process.owner.slurm_job or "").isdecimal() and not (process.host and process.host.uid == 0)
