"""Gives the engine what it may not fetch itself: the time, and the host's side of each process."""

import time
from collections.abc import Iterable

from gpumemd.accounting.clock import Now
from gpumemd.accounting.engine import Engine
from gpumemd.accounting.events import Emit
from gpumemd.accounting.node import Found
from gpumemd.accounting.options import EngineOptions
from gpumemd.accounting.tallies import Checkpoint
from gpumemd.sampling.host.records import HostProcess
from gpumemd.sampling.host.table import ProcessTable
from gpumemd.sampling.readings import DriverStarted, Message


def _now() -> Now:
    return Now(time.monotonic(), time.time())


class Feeder:
    def __init__(self, options: EngineOptions, table: ProcessTable) -> None:
        self.table = table
        self.listeners: list[Emit] = []
        self.engine = Engine(options, _now(), self.listeners)

    def tell_time(self) -> Now:
        self.engine.now = _now()
        return self.engine.now

    def receive(self, message: Message) -> None:
        node = self.engine.node
        if isinstance(message, DriverStarted):
            node.pid_match = self.table.procfs.pid_match(message.version)
        node.apply(message, self._find(node.strangers(message)), self.tell_time())

    def refresh(self, final: bool = False, also: Iterable[HostProcess | None] = ()) -> None:
        """`also` are processes to go on reading, of which the engine has not heard yet."""
        engine = self.engine
        self.table.refresh([*engine.wanted_processes(), *filter(None, also)], engine.wanted_jobs())
        found = self._find(engine.node.strangers())
        self.tell_time()
        engine.refresh(found, final)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.table.earlier_jobs = {member: job.key for job in checkpoint.jobs for member in job.members}
        found = self._find(process.pid for process in checkpoint.processes)
        members = (self.table.find(pid) for job in checkpoint.jobs for pid in job.members.values())
        self.engine.restore(checkpoint, {**found, **{each.pid: each for each in members if each}})

    def _find(self, pids: Iterable[int]) -> Found:
        return {pid: process for pid in sorted(pids) if (process := self.table.find(pid, on_gpu=True))}
