"""Tells the engine which GPUs a scheduler has given to which job, so that unused ones are on record too."""

import logging
from collections.abc import Iterator

from gpumemd.accounting.tracked import TrackedGpu
from gpumemd.model import Owner
from gpumemd.sampling.host.allocations import read_allocations
from gpumemd.watching.feeder import Feeder

log = logging.getLogger(__name__)


class JobMapping:
    def __init__(self, directory: str, feeder: Feeder) -> None:
        self._directory, self._engine, self._table = directory, feeder.engine, feeder.table
        self._has_complained = False

    def refresh(self) -> None:
        jobs_of: dict[TrackedGpu, dict[str, None]] = {gpu: {} for gpu in self._engine.node.gpus}
        for gpu, numbers in self._read():
            jobs_of[gpu] |= dict.fromkeys(numbers)
        allocations = []
        for gpu, jobs in jobs_of.items():
            gpu.allocated_to = tuple(jobs)
            allocations += [(self._table.job_of_slurm(job), Owner(slurm_job=job), gpu) for job in jobs]
        self._engine.jobs.allocate(allocations, self._engine.now)

    def _read(self) -> Iterator[tuple[TrackedGpu, list[str]]]:
        node = self._engine.node
        try:
            files, self._has_complained = read_allocations(self._directory), False
        except OSError as error:
            if not self._has_complained:
                log.warning("cannot read the job mapping in %s: %s", self._directory, error.strerror)
            files, self._has_complained = {}, True
        by_index = {str(gpu.index): gpu for gpu in node.gpus}
        for name, numbers in files.items():
            if gpu := by_index.get(name.partition(".")[0]) or node.find_gpu(
                name
            ):  # "1.3" is in a MIG instance.
                yield gpu, numbers
