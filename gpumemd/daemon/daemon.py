"""Puts the parts together, and publishes their state as frozen snapshots."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Iterator

import psutil

from gpumemd import __version__
from gpumemd.accounting.clients import Registry, TrackedClient, TrackedPool
from gpumemd.accounting.history import History
from gpumemd.accounting.ledger import Ledger
from gpumemd.accounting.node import Node
from gpumemd.accounting.recorder import Recorder
from gpumemd.accounting.tracked import TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.daemon import socket_server
from gpumemd.daemon.settings import Settings
from gpumemd.daemon.storage.store import Store
from gpumemd.daemon.supervisor import CALL_PATIENCE, Supervisor
from gpumemd.daemon.trim import Trimmer
from gpumemd.errors import Refusal
from gpumemd.model import Host, Series, Snapshot, TrimResult
from gpumemd.reports import OomReport, Report, TrimRequest
from gpumemd.sampling.host.cgroups import PodContainer, PodDirectory
from gpumemd.sampling.host.identity import Identities
from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.sampling.readings import Assignment, DriverFailed, GpuFailed, Message, Sample, Xid
from gpumemd.selection import Selection
from gpumemd.simulator import SIMULATOR_VARIABLE
from gpumemd.simulator.procfs import SimulatedProcFs

log = logging.getLogger(__name__)

_LATE_SECONDS = 0.5


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.simulated = settings.simulator is not None
        identities = Identities(
            SimulatedProcFs(settings.simulator) if settings.simulator else ProcFs(),
            PodDirectory(settings.container_log_dir),
            PodContainer(settings.pod_name, settings.pod_namespace),
        )
        self.node = Node(settings, identities, self)
        self.registry = Registry(settings.peak_window, identities, self)
        self.store = Store(settings.state_dir)
        self.trimmer = Trimmer(self.node, self.registry, self._fresh_sample)
        self._history = History(self.simulated)
        self._recorder = Recorder(self.node, self.registry, self._history, self.store, self.simulated)
        self._host = _read_host()
        self._snapshot: Snapshot | None = None
        self._published = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def running(self, listener: socket.socket | None) -> AsyncIterator[None]:
        settings = self._settings
        supervisor = Supervisor(
            Assignment(settings.interval, settings.watch_interval, settings.enable_accounting, CALL_PATIENCE),
            {SIMULATOR_VARIABLE: settings.simulator or ""},
            self._receive,
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.store.close)
            stack.callback(lambda: self._recorder.flush(time.monotonic(), final=True))
            stack.callback(self._cancel_timer)
            stack.push_async_callback(supervisor.stop)
            supervisor.start()
            self._publish()
            if listener:
                stack.callback(_unlink, listener.getsockname())
                server = await asyncio.get_running_loop().create_unix_server(
                    lambda: socket_server.Connection(self.registry, self.trimmer.trim_for_user),
                    sock=listener,
                    backlog=socket.SOMAXCONN,
                )
                stack.callback(server.close)
            yield

    @property
    def ready(self) -> bool:
        """Whether the first attempt at a sample is over, however it went."""
        return self.node.sampled_at is not None or self.node.problem is not None

    @property
    def needs_restart(self) -> str | None:
        """What is wrong, if only a restart can mend it."""
        return "access to the GPUs was lost; a restart may help" if self.node.needs_restart else None

    def put_client(self, client_id: str, report: Report) -> None:
        self.registry.put(client_id, report)

    def remove_client(self, client_id: str) -> None:
        client = self.registry.get(client_id)
        if client.line:
            raise Refusal(409, "a client on the socket leaves when it closes its connection")
        self.registry.remove(client)

    async def trim_client(self, client_id: str, request: TrimRequest) -> TrimResult:
        return await self.trimmer.trim(self.registry.get(client_id), request)

    @property
    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            self._snapshot = self._take_snapshot()
        return self._snapshot

    def history(self, selection: Selection, seconds: int, pools: bool) -> Iterator[Series]:
        wanted = [
            labelled
            for labelled in self._history.traces(self.node, self.registry if pools else None)
            if selection.matches([labelled.label], labelled.label.pid, labelled.label.owner)
        ]
        return self._history.series(wanted, time.monotonic(), seconds)

    def _receive(self, message: Message) -> None:
        try:
            self.node.apply(message)
        except Exception:  # One bad message must not end the sampling.
            log.exception("cannot apply a sampler's message")
        if isinstance(message, Sample | GpuFailed | DriverFailed | Xid):
            self._publish()

    def _publish(self, late: bool = False) -> None:
        """Runs on each sample, and by a timer when none comes."""
        self._cancel_timer()
        interval = self._settings.interval
        pause = min(interval, 1) if late else interval + _LATE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(pause, self._publish, True)

        now = time.monotonic()
        self._host = _read_host()
        self.node.refresh(now)
        self.registry.refresh(now)
        self._history.expire(now)
        self._recorder.flush(now)
        self._snapshot = self._take_snapshot()
        self._published.set()
        self._published = asyncio.Event()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def _fresh_sample(self) -> None:
        """Wait until the driver's figures are newer than this call, if any GPU is being read."""
        asked = time.monotonic()
        while self.node.last_look < asked and any(gpu.reading for gpu in self.node.gpus):
            await self._published.wait()

    def _take_snapshot(self) -> Snapshot:
        node, now = self.node, time.monotonic()
        ledger = Ledger(node, self.registry, now, self.simulated)
        gap = node.gap_microseconds.peak(now)
        return Snapshot(
            time=time.time(),
            sampled_at=node.sampled_at,
            interval_seconds=self._settings.interval,
            peak_window_seconds=self._settings.peak_window,
            version=__version__,
            simulated=self.simulated,
            nvml_up=node.nvml_up,
            note=node.problem,
            driver_version=node.driver_version,
            store_up=self.store.up,
            watcher_longest_gap_seconds=None if gap is None else gap / 1e6,
            oom_events_on_unknown_gpus=self._recorder.ooms_on_unknown_gpus,
            host=self._host,
            gpus=ledger.gpus(),
            processes=ledger.processes(),
            workloads=ledger.workloads(),
            clients=ledger.clients(),
        )

    # What the node and the registry witness.

    def holding_ended(self, gpu: TrackedGpu, holding: TrackedHolding, when: float) -> None:
        self._history.keep_holding(gpu, holding, when)
        self._recorder.holding_ended(gpu, holding, when)

    def process_ended(self, process: TrackedProcess, when: float) -> None:
        self._recorder.process_ended(process, when)

    def gpu_lost(self, gpu: TrackedGpu, reason: str) -> None:
        self._recorder.gpu_lost(gpu, reason)

    def xid(self, gpu: TrackedGpu, code: int) -> None:
        self._recorder.xid(gpu, code)

    def pool_ended(self, client: TrackedClient, pool: TrackedPool, when: float) -> None:
        self._history.keep_pool(self.node, client, pool, when)

    def oom(self, client: TrackedClient, oom: OomReport) -> None:
        self._recorder.oom(client, oom)

    def clients_changed(self) -> None:
        self._snapshot = None


def _read_host() -> Host:
    memory = psutil.virtual_memory()
    return Host(memory.total, memory.available)


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
