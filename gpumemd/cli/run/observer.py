"""Watches the command from a thread, with the daemon's own engine, samplers and socket."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from gpumemd.accounting.options import EngineOptions
from gpumemd.cli.run.command import Outcome
from gpumemd.cli.run.report import RunJson, RunLog
from gpumemd.daemon.admission import Admission
from gpumemd.daemon.core import Core
from gpumemd.sampling.children.launch import Launched
from gpumemd.sampling.host.owners import Owners
from gpumemd.sampling.host.table import ProcessTable
from gpumemd.sampling.readings import Assignment
from gpumemd.simulator import SIMULATOR_VARIABLE
from gpumemd.simulator.procfs import procfs_of
from gpumemd.units import format_duration
from gpumemd.watching.feeder import Feeder
from gpumemd.watching.messages import Watch
from gpumemd.watching.tree_watch import TreeWatch, new_outline

_START_PATIENCE_SECONDS = 3.0  # A driver that is slower to start holds the command up no further.
_LONGEST_USUAL_GAP_SECONDS = 1.0


class Observer:
    def __init__(self, order: Watch, assignment: Assignment, snapshot: Path | None) -> None:
        self.socket_name = f"gpumemd-run-{os.urandom(8).hex()}"
        self._order, self._assignment, self._snapshot = order, assignment, snapshot
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.socket_name)  # Abstract, so that nothing is left behind.
        self._listener.listen(socket.SOMAXCONN)
        self._ready = threading.Event()
        self._started: Future[float] = Future()
        self._ended: Future[tuple[int, Outcome, float]] = Future()
        self._report: Future[RunJson | None] = Future()

    def start(self, sampler: Launched | None) -> None:
        """Returns when the GPUs are being watched, or that has taken too long."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the main thread's.
        self._thread = threading.Thread(target=self._run, args=[sampler], daemon=True)
        self._thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._ready.wait(_START_PATIENCE_SECONDS)

    def command_started(self) -> None:
        self._started.set_result(time.monotonic())

    def finish(self, pid: int, outcome: Outcome) -> RunJson | None:
        self._ended.set_result((pid, outcome, time.monotonic()))
        return self._report.result()

    def join(self) -> None:
        self._thread.join()

    def _run(self, sampler: Launched | None) -> None:
        try:
            asyncio.run(self._observe(sampler))
        finally:  # Whatever has gone wrong here, the command runs and its status is passed on.
            self._ready.set()
            if not self._report.done():
                self._report.set_result(None)

    async def _observe(self, sampler: Launched | None) -> None:
        order, assignment, simulator = self._order, self._assignment, os.environ.get(SIMULATOR_VARIABLE)
        options = EngineOptions(interval=assignment.interval, peak_window=math.inf, simulated=bool(simulator))
        feeder = Feeder(options, ProcessTable(procfs_of(simulator), Owners()))
        watch = TreeWatch(feeder, order)
        log = RunLog(feeder, watch, self._snapshot)
        core = Core(feeder, Admission(feeder), assignment, {}, log.take_records)
        core.switchboard.only_uid = os.geteuid()

        async def measure_host() -> None:
            watch.measure_host(at_once=True)  # The command may last only milliseconds.
            while True:
                await asyncio.sleep(watch.measure_host())

        async with core.running(self._listener, sampler):
            with core.watchdog.guard("measuring the host"):
                watch.measure_host()  # The first look goes through all of /proc.
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(core.wait_until_ready(), _START_PATIENCE_SECONDS)
            if not core.is_ready:
                watch.note = "NVML hung or was slow to start, so the command began unwatched"
            self._ready.set()
            started = await asyncio.wrap_future(self._started)
            watch.gpu_outline, watch.host_outline = new_outline(started), new_outline(started)
            measuring = core.watchdog.keep_running("measuring the host", measure_host)
            pid, outcome, ended = await asyncio.wrap_future(self._ended)
            measuring.cancel()

            for process in (*watch.processes(), *feeder.engine.wanted_processes()):
                if process.pid == pid:
                    process.told_status = outcome.shell_status
            with core.watchdog.guard("measuring the host"):
                watch.measure_host(at_once=True, wait=True)
            await core.finish()
            watch.note = watch.note or core.watchdog.first_failure or self._gap_note(feeder, ended)
            self._report.set_result(log.report(outcome, started, ended))

    def _gap_note(self, feeder: Feeder, ended: float) -> str | None:
        node = feeder.engine.node
        if any(gpu.last_look < ended and not gpu.problem for gpu in node.gpus):
            return "NVML hung, so the peaks are those until it last answered"
        gap = (node.gap_microseconds.peak(ended) or 0) / 1e6
        if node.driver_starts > 1 and node.gpus:
            return "the sampler had to be started again, so the peaks may be short"
        if gap > self._order.interval + _LONGEST_USUAL_GAP_SECONDS:
            return f"the GPUs went unwatched for {format_duration(gap)}, so the peaks may be short"
        return None
