"""Follows each job over its processes and GPUs."""

import hashlib
import signal
from collections.abc import Container, Iterable
from dataclasses import replace

from gpumemd.accounting.clock import Now
from gpumemd.accounting.fairness import keep_fairly
from gpumemd.accounting.series import WindowPeak
from gpumemd.accounting.tallies import JobTally, PlaceTally
from gpumemd.accounting.tracked import TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.accounting.workloads import count_sample
from gpumemd.model import Incident, JobEnding, JobProcess, Owner
from gpumemd.sampling.host.records import HostJob, HostProcess
from gpumemd.sampling.readings import highest, remainder, total

MOST_PROCESSES = 256
MOST_INCIDENTS = 100
_MOST_RESUMABLE = 256
_BEFORE_A_KILL_SECONDS = 10.0
_BY_SIGNAL = range(129, 129 + signal.NSIG)
_STOPPED_BY_LAUNCHER = 128 + signal.SIGTERM

HoldingsByPlace = dict[tuple[TrackedGpu, str | None], list[TrackedHolding]]
"""A place is a GPU, and under MIG an instance's UUID."""


def _need(holding: TrackedHolding) -> int | None:
    """The most that was live and what lies outside the pools. Without pools, all that it held."""
    tally = holding.tally
    if tally.peak_live_bytes is None or tally.overhead_bytes is None or tally.peak_bytes is None:
        return tally.peak_bytes
    # A brief allocation outside the pools shows only as a peak that their own mark does not explain.
    overhead = max(tally.overhead_bytes, remainder(tally.peak_bytes, tally.peak_reserved_bytes) or 0)
    return min(tally.peak_live_bytes + overhead, tally.peak_bytes)


class TrackedJob:
    def __init__(self, host: HostJob, tally: JobTally) -> None:
        self.host, self.tally = host, tally
        self.processes: set[TrackedProcess] = set()  # Those on a GPU, and those whose exit is awaited.
        self.allocated: set[TrackedGpu] = set()
        self.gpu_bytes: int | None = None
        self.host_bytes = WindowPeak(_BEFORE_A_KILL_SECONDS)
        self.last_active = tally.started_at
        self.placed: HoldingsByPlace = {}  # As of `note_sizes`.
        self.is_placed = False  # Whether that has all its holdings.

    def place(self, gpu: TrackedGpu, mig_uuid: str | None) -> PlaceTally:
        key = mig_uuid or gpu.uuid or ""
        if key not in self.tally.places:
            self.tally.places[key] = PlaceTally(gpu=gpu.index, uuid=gpu.uuid, mig_uuid=mig_uuid)
        return self.tally.places[key]

    def _holdings_by_place(self, leaving: TrackedHolding | None = None) -> HoldingsByPlace:
        groups: HoldingsByPlace = {}
        present = (holding for process in self.processes for holding in process.holdings.values())
        for holding in (*present, *filter(None, [leaving])):
            gpu = holding.gpu
            # Under MIG, the next sample tells which instance it is in.
            if holding.mig_uuid or (gpu.reading and not gpu.reading.mig):
                groups.setdefault((gpu, holding.mig_uuid), []).append(holding)
        return groups

    def note_sizes(self) -> None:
        sizes = [each.memory.value for process in self.processes for each in process.holdings.values()]
        self.gpu_bytes = sum(filter(None, sizes)) if not sizes or any(sizes) else total(sizes)
        marks = (process.tally.peak_gpu_bytes for process in self.processes)
        self.tally.peak_gpu_bytes = highest(
            self.tally.peak_gpu_bytes, self.gpu_bytes if sizes else None, *marks
        )
        self.placed = self._holdings_by_place()
        for where, holdings in self.placed.items():
            place, together = self.place(*where), total(holding.memory.value for holding in holdings)
            place.peak_bytes = highest(
                place.peak_bytes, together, *(each.tally.peak_bytes for each in holdings)
            )
        self.is_placed = sum(map(len, self.placed.values())) == len(sizes)

    def current_tally(self) -> JobTally:
        """What can only rise is worked out when it is asked for, and when a process leaves."""
        self.note_sizes()
        self.note_needs()
        for process in self.processes:
            self.note_process(process)
        return self.tally

    def tally_to_save(self) -> JobTally:
        """With its GPU processes and its eldest members. The others are found as their descendants."""
        tally, members = self.current_tally(), self.host.members
        tally.members = {
            each.key: pid
            for pid, each in members.items()
            if each.key in tally.processes or each.parent_pid not in members
        }
        return tally

    def note_needs(self, leaving: TrackedHolding | None = None) -> None:
        """Processes that run side by side may all be at their peaks at once.

        A need can fall when a process's pools become known, so it is only settled when a process leaves.
        """
        for where, holdings in self._holdings_by_place(leaving).items():
            place = self.place(*where)
            place.capacity_bytes = holdings[0].gpu.usable_in(place.mig_uuid) or place.capacity_bytes
            lives = [
                each.tally.peak_live_bytes for each in holdings if each.tally.peak_live_bytes is not None
            ]
            place.peak_live_bytes = highest(place.peak_live_bytes, sum(lives) if lives else None)
            place.needed_bytes = highest(place.settled_need_bytes, total(map(_need, holdings)))
            if leaving in holdings:
                place.settled_need_bytes = place.needed_bytes
                place.peak_bytes = highest(place.peak_bytes, *(each.tally.peak_bytes for each in holdings))

    def note_process(self, process: TrackedProcess, running: bool = True, status: int | None = None) -> None:
        tally, host = self.tally, process.host
        assert host
        listed = tally.processes.get(host.key)  # It may have left the GPUs and come back.
        if listed or len(tally.processes) < MOST_PROCESSES:
            tally.processes[host.key] = JobProcess(
                pid=process.pid,
                name=host.name,
                rank=host.rank,
                running=running,
                exit_status=status,
                peak_gpu_bytes=highest(
                    process.tally.peak_gpu_bytes, listed.peak_gpu_bytes if listed else None
                ),
            )
        if (process.tally.peak_gpu_bytes or 0) >= tally.named_by_bytes:  # Its largest process names it.
            tally.name, tally.owner, tally.named_by_bytes = (
                host.name,
                host.owner,
                process.tally.peak_gpu_bytes or 0,
            )

    def note_status(self, status: int | None) -> None:
        """The first failure tells more than the ends of the ranks that the launcher then stopped."""
        if status is not None and self.tally.exit_status in (None, 0, _STOPPED_BY_LAUNCHER):
            self.tally.exit_status = status or self.tally.exit_status or 0

    def note_incident(self, incident: Incident) -> None:
        tally = self.tally
        if incident.id not in tally.incidents and (len(tally.incidents) < MOST_INCIDENTS or incident.fatal):
            tally.incidents = [*tally.incidents[1 - MOST_INCIDENTS :], incident.id]
        if incident.kind == "host_oom" or (incident.kind == "oom" and incident.fatal):
            tally.ending = "out_of_host_memory" if incident.kind == "host_oom" else "out_of_memory"

    def note_host(self, now: float) -> None:
        tally, host = self.tally, self.host
        self.host_bytes.set(now, host.memory_bytes)
        tally.peak_host_bytes = highest(tally.peak_host_bytes, host.memory_bytes)
        tally.host_limit_bytes = host.limit_bytes or tally.host_limit_bytes
        tally.host_measure = host.measure if host.memory_bytes else tally.host_measure


def ending_of(tally: JobTally) -> JobEnding | None:
    """A job that ended well has survived whatever ran out of memory in it."""
    if tally.exit_status == 0:
        return "completed"
    if tally.ending or tally.exit_status is None:
        return tally.ending
    return "killed" if tally.exit_status in _BY_SIGNAL else "failed"


class Jobs:
    def __init__(self) -> None:
        self.running: dict[str, TrackedJob] = {}
        self.waiting: dict[str, JobTally] = {}  # Restored or ended, and taken up again if they come back.
        self._of_process: dict[TrackedProcess, TrackedJob] = {}

    def of(self, process: TrackedProcess) -> TrackedJob | None:
        return self._of_process.get(process)

    def open(self, host: HostJob, owner: Owner, started: float, now: Now) -> TrackedJob:
        if job := self.running.get(host.key):
            job.host = host
            return job
        tally = self.waiting.pop(host.key, None)
        if tally:
            tally.ended_at, tally.ended_unseen = None, False
        else:
            job_id = hashlib.blake2s(f"{host.key} {now.unix}".encode(), digest_size=6).hexdigest()
            started_at = round(now.unix_at(started), 2)
            tally = JobTally(
                key=host.key, id=job_id, can_resume=host.can_resume, owner=owner, started_at=started_at
            )
        self.running[host.key] = job = TrackedJob(host, tally)
        return job

    def knows(self, host: HostJob) -> bool:
        return host.key in self.running or host.key in self.waiting

    def open_for(self, process: HostProcess, host: HostJob, now: Now) -> TrackedJob:
        job = self.open(
            host, process.owner, min(each.started for each in (process, *host.members.values())), now
        )
        job.tally.name = job.tally.name or process.name
        return job

    def add(self, process: TrackedProcess, now: Now) -> TrackedJob | None:
        host = process.host
        if not (host and host.job):
            return None
        self._of_process[process] = job = self.open_for(host, host.job, now)
        job.processes.add(process)
        job.is_placed = False
        job.tally.process_count += (
            process.tally.job_id != job.tally.id and host.key not in job.tally.processes
        )
        process.tally.job_id = job.tally.id
        job.note_process(process)
        return job

    def finish_process(self, process: TrackedProcess, status: int | None, ended_at: float) -> None:
        if job := self._of_process.pop(process, None):
            job.processes.discard(process)
            job.note_process(process, running=False, status=status)
            job.note_status(status)
            job.last_active = max(job.last_active, ended_at)

    def finish_unseen(self, key: str) -> None:
        """This process left while no daemon watched, and may have failed."""
        for tally in (*(job.tally for job in self.running.values()), *self.waiting.values()):
            if key in tally.processes:
                tally.processes[key] = replace(tally.processes[key], running=False)
                tally.exit_status = tally.exit_status or None

    def owning(self, holdings: Iterable[TrackedHolding]) -> set[TrackedJob]:
        return set(filter(None, (self.of(holding.process) for holding in holdings)))

    def count(self, gpus: list[TrackedGpu], seconds: float, when: float) -> None:
        for job in self.running.values():
            if not job.is_placed:
                job.note_sizes()
            for (gpu, mig_uuid), holdings in job.placed.items():
                if gpu in gpus:
                    count_sample(job.place(gpu, mig_uuid), holdings, seconds, when)
            for gpu in job.allocated:
                if gpu in gpus and all(used is not gpu for used, _ in job.placed):
                    job.place(gpu, None).count(seconds, 0, 0.0)

    def refresh(self, now: Now, awaited: Container[str]) -> list[JobTally]:
        """Returns the jobs that have ended. Those with an `awaited` key may still get an incident."""
        for process, job in list(self._of_process.items()):
            if process.job and process.job.key != job.host.key:
                self._move(process, job, now)
        ended = []
        for job in list(self.running.values()):
            if job.processes and job.tally.owner not in [each.owner for each in job.processes]:
                job.current_tally()  # A pod's name can come late.
            if job.allocated or not job.host.ended:
                job.last_active = now.unix
            elif not job.processes and job.host.key not in awaited:
                ended.append(self.close(self.running.pop(job.host.key).tally, job.last_active))
        return ended

    def _move(self, process: TrackedProcess, earlier: TrackedJob, now: Now) -> None:
        """It turned out to be part of a larger job."""
        earlier.processes.discard(process)
        earlier.is_placed = False
        job = self.add(process, now)
        if job and not earlier.processes:
            del self.running[earlier.host.key]
            job.tally.incidents += earlier.tally.incidents
            job.tally.places = earlier.tally.places | job.tally.places

    def close(self, tally: JobTally, ended_at: float) -> JobTally:
        tally.ended_at = round(max(ended_at, tally.started_at), 2)
        tally.members = {}
        tally.processes = {key: replace(process, running=False) for key, process in tally.processes.items()}
        self.waiting.pop(tally.key, None)
        if tally.can_resume:
            self.waiting[tally.key] = tally
            over = {key: each for key, each in self.waiting.items() if each.ended_at is not None}
            for key in over.keys() - {each.key for each in keep_fairly(over.values(), _MOST_RESUMABLE)}:
                del self.waiting[key]
        return tally

    def allocate(self, allocations: Iterable[tuple[HostJob, Owner, TrackedGpu]], now: Now) -> None:
        """The GPUs that a scheduler has given to each job, used or not."""
        for job in self.running.values():
            job.allocated = set()
        for host, owner, gpu in allocations:
            job = self.open(host, owner, now.monotonic, now)
            job.allocated.add(gpu)
            place = job.place(gpu, None)
            place.capacity_bytes, place.peak_bytes = gpu.usable_bytes, place.peak_bytes or 0
