"""Adds the store to the core, and publishes the engine's state as frozen snapshots."""

import contextlib
import dataclasses
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator

import psutil

from gpumemd.accounting import events
from gpumemd.accounting.clients import TrackedClient
from gpumemd.accounting.ledger import take_snapshot
from gpumemd.accounting.options import EngineOptions
from gpumemd.daemon.admission import Admission
from gpumemd.daemon.core import Core
from gpumemd.daemon.inquiry import explain_process
from gpumemd.daemon.job_mapping import JobMapping
from gpumemd.daemon.settings import Settings
from gpumemd.daemon.storage.saver import Saver
from gpumemd.daemon.storage.store import Store
from gpumemd.daemon.trim import Trimmer
from gpumemd.errors import Refusal
from gpumemd.explanation import ProcessContents
from gpumemd.model import Incident, Job, Series, TrimResult, as_json
from gpumemd.reports import Report, SocketMessage, TrimRequest
from gpumemd.sampling.children.launch import CALL_PATIENCE
from gpumemd.sampling.host.table import ProcessTable
from gpumemd.sampling.readings import Assignment
from gpumemd.selection import Selection
from gpumemd.snapshot import Host, Snapshot
from gpumemd.watching.feeder import Feeder

log = logging.getLogger(__name__)

_CHEAP_SECONDS = 0.01
_MOST_UNREAD_SNAPSHOTS = 2  # A view that keeps asking may miss a sample.


class Daemon:
    def __init__(self, settings: Settings, table: ProcessTable) -> None:
        options = EngineOptions(
            interval=settings.interval,
            peak_window=settings.peak_window,
            idle_after=settings.idle_after,
            simulated=settings.simulated,
        )
        assignment = Assignment(
            settings.interval,
            settings.watch_interval,
            settings.enable_accounting,
            CALL_PATIENCE,
            frugal=True,
        )
        self.store = Store(settings.state_dir)
        self._feeder = Feeder(options, table)
        self._feeder.listeners.append(_log)
        self._engine = self._feeder.engine
        self._saver = Saver(self._engine, self.store)
        self._admission = Admission(self._feeder, settings.most_clients)
        self._core = Core(
            self._feeder, self._admission, assignment, settings.sampler_environment, self._publish
        )
        self._core.switchboard.serve = self._serve
        self.watchdog = self._core.watchdog
        self._trimmer = Trimmer(self._engine.node, self._admission, self._core.fresh_sample)
        self._mapping = (
            JobMapping(settings.job_mapping_dir, self._feeder) if settings.job_mapping_dir else None
        )
        self._host = _read_host(settings.node_name)
        self._unread_snapshots = 0
        self.interval = settings.interval
        self.after_sample: Callable[[], None] = lambda: None
        self._take_snapshot()

    @contextlib.asynccontextmanager
    async def running(self, listener: socket.socket | None) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.store.close)
            if checkpoint := await self.store.open():
                with self.watchdog.guard("taking up the last daemon's jobs"):
                    self._feeder.restore(checkpoint)
            stack.callback(self._saver.save, final=True)
            if listener:
                stack.callback(_unlink, listener.getsockname())
            await stack.enter_async_context(self._core.running(listener))
            stack.push_async_callback(self._core.finish)
            yield

    @property
    def ready(self) -> bool:
        return self._core.is_ready

    @property
    def needs_restart(self) -> str | None:
        """What is wrong, if only a restart can mend it."""
        if self._engine.node.lost_access:
            return "access to the GPUs was lost; a restart may help"
        return self.watchdog.problem

    def put_client(self, client_id: str, report: Report) -> None:
        self._admission.put(client_id, report)

    def remove_client(self, client_id: str) -> None:
        seat = self._admission.get(client_id)
        if seat.way_back:
            raise Refusal(409, "a client on the socket leaves when it closes its connection")
        self._admission.remove(seat)

    async def trim_client(self, client_id: str, request: TrimRequest) -> TrimResult:
        return await self._trimmer.trim(self._admission.get(client_id), request)

    async def explain_process(self, pid: int, seconds: float | None) -> ProcessContents:
        return await explain_process(self._engine.node, self._admission, pid, seconds, asker=None)

    async def incident(self, incident_id: str) -> Incident:
        """With what is private to its job."""
        if found := await self.store.incident(incident_id.strip().lower()):
            return found
        raise Refusal(404, f"there is no incident {incident_id!r}")

    async def _serve(self, request: SocketMessage, asker: TrackedClient) -> object:
        assert asker.uid is not None
        if request.trim:
            results = await self._trimmer.trim_for_user(request.trim, asker.uid)
            return {"results": list(map(dataclasses.asdict, results))}
        if not request.incident:
            return await self._core.serve(request, asker)
        incident = await self.incident(request.incident.id)
        if not incident.internals:
            raise Refusal(404, f"incident {incident.id} has no explanation")
        if not self._admission.may_look_inside(asker, incident.internals.uid, incident.owner):
            raise Refusal(403, f"incident {incident.id} is of another user's job")
        return {"explanation": as_json(incident.explanation)}

    @property
    def snapshot(self) -> Snapshot:
        """It is taken with each sample while it has readers. Otherwise it waits for one."""
        has_news = self._changes_shown != self._admission.changes
        if self._is_outdated or (has_news and time.monotonic() > self._next_extra_snapshot):
            self._renew_snapshot()
        self._unread_snapshots = 0
        return self._snapshot

    def history(self, selection: Selection, seconds: int, pools: bool) -> Iterator[Series]:
        history, now = self._engine.history, self._feeder.tell_time()
        wanted = (
            each
            for each in history.traces(pools)
            if selection.matches([each.label], each.label.pid, each.label.owner)
        )
        return history.series(wanted, now.monotonic, seconds, now)

    async def jobs(self, selection: Selection, running: bool | None = None) -> list[Job | bytes]:
        """The running ones first, then the JSON of those that have ended."""
        current = {job.id: job for job in self._engine.running_jobs()}
        wanted = [] if running is False else filter(selection.wants_job, current.values())
        found: list[Job | bytes] = [*sorted(wanted, key=lambda job: -job.started_at)]
        if not running:
            # A job that came back is in the store too, as it was when it last ended.
            with_spares = dataclasses.replace(selection, limit=selection.limit + len(current))
            found += (job.json for job in await self.store.jobs(with_spares) if job.id not in current)
        return found[: selection.limit]

    def _publish(self) -> None:
        self._is_outdated = True
        self._saver.save()
        if self._mapping:
            self._mapping.refresh()
        with contextlib.suppress(OSError):  # Out of descriptors, which the refresh before has told.
            self._host = _read_host(self._host.name)
        if self._unread_snapshots < _MOST_UNREAD_SNAPSHOTS:
            self._renew_snapshot()
        self.after_sample()

    def _renew_snapshot(self) -> None:
        with self.watchdog.guard("taking a snapshot"):
            self._take_snapshot()
            self._unread_snapshots += 1

    def _take_snapshot(self) -> None:
        began, cpu_before = self._feeder.tell_time().monotonic, time.thread_time()
        self._snapshot = take_snapshot(self._engine, self._host, self.store.up)
        self._changes_shown, self._is_outdated = self._admission.changes, False
        # Clients that come and go between samples may not make a large snapshot take over the loop.
        cost = time.thread_time() - cpu_before
        self._next_extra_snapshot = began + (10 * cost if cost > _CHEAP_SECONDS else 0)


def _log(event: events.Event) -> None:
    if isinstance(event, events.LogLine):
        log.log(logging.WARNING if event.is_warning else logging.INFO, "%s", event.text)


def _read_host(name: str | None) -> Host:
    memory = psutil.virtual_memory()
    return Host(memory.total, memory.available, name)


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
