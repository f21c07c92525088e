"""The one engine behind the daemon, `gpumemd run` and the library. It is told the readings and the time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from gpumemd.accounting import events
from gpumemd.accounting.clients import Registry
from gpumemd.accounting.clock import Now
from gpumemd.accounting.exits import Departures, current_tally, exit_record
from gpumemd.accounting.history import History
from gpumemd.accounting.incidents import host_incident
from gpumemd.accounting.job_record import job_record
from gpumemd.accounting.jobs import Jobs, TrackedJob
from gpumemd.accounting.joining import join, process_of
from gpumemd.accounting.last_ooms import LastOoms
from gpumemd.accounting.node import Found, Node
from gpumemd.accounting.options import EngineOptions
from gpumemd.accounting.recorder import Case, Recorder
from gpumemd.accounting.restart import Inheritance
from gpumemd.accounting.tallies import Checkpoint
from gpumemd.accounting.tracked import TrackedProcess
from gpumemd.accounting.workloads import Workloads
from gpumemd.model import Exit, Holder, Incident, Job, LastOom
from gpumemd.sampling.host.records import HostJob, HostProcess

_UNWATCHED_START_SECONDS = 5.0


@dataclass
class Records:
    """What is new or has changed, for whoever keeps records."""

    incidents: list[Incident] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.incidents or self.exits or self.jobs)


class Engine:
    """Set `now`, feed `node` and `registry`, and call `refresh` once a sample. `listeners` hear all."""

    def __init__(self, options: EngineOptions, now: Now, listeners: Iterable[events.Emit] = ()) -> None:
        self.options, self.now, self._listeners = options, now, listeners
        self.refreshed_at = -math.inf
        self.node = Node(options, self._handle)
        self.registry = Registry(options, self._handle)
        self.history = History(self.node, self.registry, options.simulated)
        self.workloads = Workloads(options.peak_window)
        self.jobs = Jobs()
        self.last_ooms = LastOoms()
        self.recorder = Recorder(self.node, self.registry, self.history, self._handle)
        self._departures = Departures()
        self._inheritance = Inheritance(self.jobs)
        self.records = Records()
        self._started_at = now.unix

    def _handle(self, event: events.Event) -> None:
        now = self.now
        match event:
            case events.LevelChanged(gpu, when, changed) if changed:
                self.workloads.regroup(gpu, when)
                for job in self.jobs.owning(changed):
                    job.note_sizes()
            case events.PoolsChanged(client):
                if process := process_of(self.node, client):
                    self._join(process)
            case events.GpusSampled(gpus, seconds, when):
                for gpu in gpus:
                    self.workloads.count(gpu, seconds, when)
                self.jobs.count(gpus, seconds, when)
            case events.MarkRose(holding, size, when):
                self.workloads.touch(holding, size, when)
            case events.ProcessAppeared(process):
                self._welcome(process)
            case events.HoldingEnded(holding, when):
                self.history.keep_holding(holding, when)
                self.recorder.holding_ended(holding, when, now)
                if owning := self.jobs.of(holding.process):
                    owning.note_needs(leaving=holding)
                    owning.note_sizes()
            case events.ProcessLeft(process, when):
                self._departures.add(process, when)
            case events.PoolEnded(client, pool, when):
                self.history.keep_pool(client, pool, when)
            case events.AllocationFailed():
                self.recorder.allocation_failed(event, now)
            case events.XidRaised() | events.GpuLost():
                self.recorder.gpu_trouble(event, now)
        for listener in self._listeners:
            listener(event)

    def _join(self, process: TrackedProcess) -> None:
        for holding in process.holdings.values():
            join(self.node, self.registry, holding, self.now.monotonic)

    def _welcome(self, process: TrackedProcess) -> None:
        host = process.host
        assert host
        process.tally = tally = self._inheritance.processes.pop(host.key, process.tally)
        tally.key, tally.started_at = host.key, tally.started_at or round(self.now.unix_at(host.started), 2)
        tally.peak_host_bytes = max(tally.peak_host_bytes or 0, host.rss_bytes or 0) or None
        is_new_job = host.job is not None and not self.jobs.knows(host.job)
        job = self.jobs.add(process, self.now)
        before_us = self._started_at - job.tally.started_at if job and is_new_job else 0
        if job and before_us > _UNWATCHED_START_SECONDS:
            job.tally.unwatched_seconds = before_us

    def wanted_processes(self) -> Iterator[HostProcess]:
        """Those that the host must go on reading."""
        yield from filter(None, (each.host for each in (*self.node.processes.values(), *self._departures)))
        yield from filter(None, (client.host for client in self.registry))
        yield from self.recorder.awaited()
        yield from self._inheritance.awaited()

    def wanted_jobs(self) -> Iterator[HostJob]:
        return (job.host for job in self.jobs.running.values())

    def refresh(self, found: Found, final: bool = False) -> None:
        """Once a sample, when the host has been read. The `final` one waits for nothing."""
        now = self.now
        self._count_unwatched(now.monotonic - self.refreshed_at)
        self.refreshed_at = now.monotonic
        self.node.refresh(found, now)
        self.workloads.refresh(self.node.gpus, now.monotonic)
        self.history.expire(now.monotonic)
        for process in self.node.processes.values():
            self._join(process)
        for job in self.jobs.running.values():
            self.note_host(job)
        for case, incident in self.recorder.flush(now, final):
            self._note_case(case, incident)
        self.last_ooms.expire(now.unix)
        self._close_what_ended(final)

    def _count_unwatched(self, seconds: float) -> None:
        """While the driver or a GPU is down, no peak is seen and no GPU time is counted."""
        down = {gpu for gpu in self.node.gpus if gpu.problem}
        if not (down or self.node.problem) or math.isinf(seconds):
            return
        for job in self.jobs.running.values():
            if self.node.problem or any(down & process.holdings.keys() for process in job.processes):
                job.tally.unwatched_seconds += seconds

    def note_host(self, job: TrackedJob) -> None:
        """After each reading of the job's host side."""
        kills, job.host.kills = job.host.kills, []
        for kill in kills:
            stand_in = Holder(name=job.current_tally().name, owner=job.tally.owner)
            incident = host_incident(
                kill, job.host, stand_in, job.host_bytes.peak(self.now.monotonic), self.now
            )
            self._handle(events.LogLine(f"incident {incident.id}: {incident.verdict!a}"))
            self.recorder.excuse(job.host, self.now)
            self._keep(incident, job)
            owner = job.tally.owner.workload()
            self.last_ooms.note(
                [
                    LastOom(
                        owner=owner,
                        cause="host_oom",
                        outcome="inferred" if kill.inferred else "fatal",
                        time=incident.time,
                    )
                ]
            )
        job.note_host(self.now.monotonic)

    def _note_case(self, case: Case, incident: Incident) -> None:
        host = case.first.host
        job = self.jobs.running.get(host.job.key) if host and host.job else None
        if host and host.job and not job and not incident.job_id:
            job = self.jobs.open_for(host, host.job, self.now)  # It failed before it had anything on a GPU.
        case.incident = self._keep(incident, job)
        if incident.owner and (case.fate or incident.inferred):
            oom = LastOom(
                owner=incident.owner.workload(),
                gpu=incident.gpu,
                cause=incident.cause,
                outcome="inferred" if case.fate is None or case.fate == "unknown" else case.fate,
                time=incident.last_time,
            )
            self.last_ooms.note([oom])

    def _keep(self, incident: Incident, job: TrackedJob | None) -> Incident:
        if job:
            job.note_incident(incident)
        job_id = job.tally.id if job else incident.job_id
        self.records.incidents.append(replace(incident, job_id=job_id, simulated=self.options.simulated))
        return self.records.incidents[-1]

    def _close_what_ended(self, final: bool) -> None:
        now, simulated = self.now, self.options.simulated
        for process, when in self._departures.take_settled(now.monotonic, final):
            status = process.host.status if process.host else None
            self.records.exits.append(
                exit_record(current_tally(process), now.unix_at(when), status, simulated)
            )
            self.jobs.finish_process(process, status, now.unix_at(when))
        awaited = {host.job.key for host in self.recorder.awaited() if host.job}
        ended = self.jobs.refresh(now, () if final else awaited)
        if self.node.sampled_at or self.node.problem:
            has_seen_all = self.node.nvml_up and all(gpu.reading for gpu in self.node.gpus)
            processes, unclaimed, last_seen = self._inheritance.take_ended(has_seen_all)
            self.records.exits += [exit_record(tally, last_seen, None, simulated) for tally in processes]
            ended += unclaimed
        self.records.jobs += [job_record(tally, simulated) for tally in ended]

    def take_records(self) -> Records:
        records, self.records = self.records, Records()
        return records

    def running_jobs(self) -> Iterator[Job]:
        unclaimed = (tally for tally in self.jobs.waiting.values() if tally.ended_at is None)
        tallies = [*(job.current_tally() for job in self.jobs.running.values()), *unclaimed]
        return (job_record(tally, self.options.simulated) for tally in tallies)

    def checkpoint(self) -> Checkpoint:
        """It shares the engine's own tallies, so it is to be encoded at once."""
        processes = map(current_tally, (*self.node.processes.values(), *self._departures))
        return Checkpoint(
            time=self.now.unix,
            processes=[*processes, *self._inheritance.processes.values()],
            jobs=[*(job.tally_to_save() for job in self.jobs.running.values()), *self.jobs.waiting.values()],
            last_ooms=list(self.last_ooms),
            last_xids={gpu.uuid: gpu.last_xids for gpu in self.node.gpus if gpu.uuid},
        )

    def restore(self, checkpoint: Checkpoint, found: Found) -> None:
        self._inheritance.accept(checkpoint, found, self.now)
        self.last_ooms.note(checkpoint.last_ooms)
        self.node.earlier_xids = checkpoint.last_xids
