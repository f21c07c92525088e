"""Takes up the tallies of the last daemon, for the processes and jobs that it left running."""

from collections.abc import Iterator, Mapping

from gpumemd.accounting.clock import Now
from gpumemd.accounting.jobs import Jobs
from gpumemd.accounting.tallies import Checkpoint, JobTally, ProcessTally
from gpumemd.sampling.host.records import HostProcess

_LONGEST_IDLE_GAP_SECONDS = 60  # A process that was idle before and after a longer gap may have worked in it.


class Inheritance:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._saved_at = 0.0
        self.processes: dict[str, ProcessTally] = {}
        self._hosts: dict[str, HostProcess] = {}  # Of those that are still alive.

    def accept(self, checkpoint: Checkpoint, found: Mapping[int, HostProcess], now: Now) -> None:
        self._saved_at, gap = checkpoint.time, max(now.unix - checkpoint.time, 0)
        self.processes = {tally.key: tally for tally in checkpoint.processes if tally.key}
        self._hosts = {host.key: host for host in found.values() if host.key in self.processes}
        for process in self.processes.values():
            process.unwatched_seconds += gap
            process.idle_seconds += min(gap, _LONGEST_IDLE_GAP_SECONDS) if process.idle_seconds else 0
        for job in checkpoint.jobs:
            job.unwatched_seconds += gap if job.ended_at is None else 0
            self._jobs.waiting[job.key] = job
        for host in found.values():  # A job may live on with nothing on a GPU, as between two trials.
            if host.job and not host.ended and self._jobs.knows(host.job):
                self._jobs.open_for(host, host.job, now).last_active = now.unix

    def awaited(self) -> Iterator[HostProcess]:
        return (host for key, host in self._hosts.items() if key in self.processes)

    def take_ended(self, has_seen_all: bool) -> tuple[list[ProcessTally], list[JobTally], float]:
        """What has not come back and will not, and when it was last seen."""
        gone = [
            key for key in self.processes if has_seen_all or key not in self._hosts or self._hosts[key].ended
        ]
        processes = [self.processes.pop(key) for key in gone]
        for key in gone:
            self._jobs.finish_unseen(key)
        expected = {process.job_id for process in self.processes.values()}
        unclaimed = [
            job for job in self._jobs.waiting.values() if job.ended_at is None and job.id not in expected
        ]
        for job in unclaimed:
            job.ended_unseen = True
        return processes, [self._jobs.close(job, self._saved_at) for job in unclaimed], self._saved_at
