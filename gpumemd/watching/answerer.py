"""The sampler behind `MemoryMonitor` and `process_usage`.

It runs the engine itself, so it misses nothing while its parent holds the GIL and reads no messages.
"""

import contextlib
import math
import socket
import time
from typing import Any

from gpumemd.accounting.options import EngineOptions
from gpumemd.sampling.children.channel import Channel, wait_for_news
from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.host.owners import Owners
from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.sampling.host.table import ProcessTable
from gpumemd.sampling.nvml.driver import Driver, DriverError
from gpumemd.sampling.readings import Assignment, Message, Sample, SamplerError, total
from gpumemd.sampling.sampler import Sampler
from gpumemd.sockets import peer_of
from gpumemd.watching.blind_spots import blind_spot
from gpumemd.watching.feeder import Feeder
from gpumemd.watching.messages import AskPeaks, AskUsage, GpuUsage, Leave, Peaks, ProcessUsage, Request, Watch
from gpumemd.watching.tree_watch import TreeWatch

_SAMPLE_SECONDS = 1.0
_UTILIZATION_SECONDS = 0.2  # The driver samples it no more often, and a read takes over a millisecond.
_REQUEST_SECONDS = 1.0
_ASLEEP_SECONDS = 3600.0


class Answerer:
    """Each request has a connection of its own. Its first one says what this sampler is for."""

    def __init__(self, api: Any, procfs: ProcFs, parent: int) -> None:
        self._api, self._parent = api, parent
        self._table = ProcessTable(procfs, Owners())
        self._cleanup = contextlib.ExitStack()
        self._feeder: Feeder | None = None
        self._sampler: Sampler | None = None
        self._watch: TreeWatch | None = None
        self._error: str | None = None
        # A signal handler can ask while the call that it interrupted has connected and not yet spoken.
        self._callers: list[socket.socket] = []

    def serve(self, listener: socket.socket) -> None:
        with self._cleanup:
            while True:
                for ready in wait_for_news([*self._callers, listener], self._work()):
                    goes_on = self._accept(ready) if ready is listener else self._take_request(ready)
                    if not goes_on:
                        return

    def _accept(self, listener: socket.socket) -> bool:
        """Whether to go on."""
        try:
            caller, _ = listener.accept()
        except OSError:  # It was shut down, as the parent has gone.
            return False
        if peer_of(caller).pid == self._parent:
            self._callers.append(caller)
        else:
            caller.close()
        return True

    def _work(self) -> float:
        if not self._watch:
            return _ASLEEP_SECONDS
        until_host = self._watch.measure_host()
        return self._sampler.work() if self._sampler else until_host

    def _take_request(self, caller: socket.socket) -> bool:
        """Whether to go on."""
        self._callers.remove(caller)
        # A caller that was interrupted has hung up, and wants no answer.
        with caller, contextlib.suppress(EOFError, ConnectionError, TimeoutError):
            caller.settimeout(_REQUEST_SECONDS)
            request: Request = Channel(caller).receive()
            if isinstance(request, Leave):
                return False
            Channel(caller).send(self._answer(request))
        return True

    def _answer(self, request: Watch | AskPeaks | AskUsage) -> Peaks | ProcessUsage:
        match request:
            case AskUsage(pid):
                return self._usage(pid, self._feeder or self._start(None))
            case Watch():
                self._start(request)
        assert self._watch
        is_first_or_last = isinstance(request, Watch) or request.last
        self._watch.measure_host(at_once=True, wait=is_first_or_last)
        if self._sampler and is_first_or_last:
            self._sampler.sample_now()
        elif self._sampler:
            self._sampler.look_now()
        self._watch.note = self._watch.note or self._error
        return self._watch.peaks()

    def _start(self, order: Watch | None) -> Feeder:
        interval = max(_SAMPLE_SECONDS, order.interval) if order else _ASLEEP_SECONDS
        window = math.inf if order else _SAMPLE_SECONDS
        options = EngineOptions(interval=interval, peak_window=window, since=time.monotonic())
        self._feeder = Feeder(options, self._table)
        self._watch = order and TreeWatch(self._feeder, order)
        if order:
            assignment = Assignment(interval, order.interval, False, 0, sensors=False, utilization=False)
        else:  # Here the interval only says how far back utilization goes.
            assignment = Assignment(_SAMPLE_SECONDS, 0, False, 0, sensors=False)
        try:
            driver = self._cleanup.enter_context(contextlib.closing(Driver(self._api)))
            self._sampler = Sampler(driver, assignment, self._receive, Heartbeat())
        except DriverError as error:
            self._feeder.receive(error.failure)
        return self._feeder

    def _receive(self, message: Message) -> None:
        assert self._feeder
        self._feeder.receive(message)
        if isinstance(message, SamplerError):
            self._error = f"the sampler failed with {message.details.splitlines()[-1]}"
        elif isinstance(message, Sample):
            self._feeder.refresh()
            self._feeder.engine.take_records()

    def _usage(self, pid: int, feeder: Feeder) -> ProcessUsage:
        node = feeder.engine.node
        if self._sampler:
            is_fresh = time.monotonic() - feeder.engine.refreshed_at < _UTILIZATION_SECONDS
            if is_fresh:
                self._sampler.look_now()
            arrivals = node.processes[pid].holdings.values() if pid in node.processes else ()
            if not is_fresh or any(each.since > feeder.engine.refreshed_at for each in arrivals):
                self._sampler.sample_now()
        process, note = node.processes.get(pid), self._error or blind_spot(node)
        holdings = (
            [each for gpu, each in process.holdings.items() if gpu.reading]
            if process and process.host
            else []
        )
        gpus = tuple(
            sorted(
                GpuUsage(each.gpu.index, each.gpu.uuid or "", each.memory.value, each.utilization)
                for each in holdings
            )
        )
        if not gpus:
            return ProcessUsage(pid, note=note) if note else ProcessUsage(pid, 0, 0.0)
        ratios = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
        mean = sum(ratios) / len(ratios) if len(ratios) == len(gpus) else None
        return ProcessUsage(pid, total(gpu.memory_bytes for gpu in gpus), mean, gpus, note)
