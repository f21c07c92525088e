"""The processes that a monitor watches, and their host memory."""

import contextlib
import os
import time
from collections.abc import Iterable

from gpumemd.sampling.children.process import PROCESS_NAME
from gpumemd.sampling.host.background import Lookup
from gpumemd.sampling.host.procfs import PAGE_BYTES, ProcFs, Stat
from gpumemd.sampling.peaks import Watch
from gpumemd.sampling.readings import highest

_PSS_SECONDS = 1.0  # Each read stalls the process's own `mmap` calls.
_MOST_ENDED = 20  # Of those that never used a GPU, only the largest are remembered.


class Member:
    def __init__(self, procfs: ProcFs, pid: int, stat: Stat) -> None:
        self.pid, self.stat = pid, stat
        self.peak_gpu: int | None = None
        self.peak_host: int | None = None
        self._procfs = procfs
        self._script = Lookup(lambda: procfs.script(pid))
        # Held open: that is faster, and it cannot come to mean a new process with the same PID.
        self._statm = os.open(procfs.path(pid, "statm"), os.O_RDONLY)

    @property
    def name(self) -> str:
        return self._script.value or self.stat.command

    def rss(self) -> int:
        try:
            return int(os.pread(self._statm, 128, 0).split(None, 2)[1]) * PAGE_BYTES
        except (OSError, IndexError):
            return 0

    def refresh(self) -> bool:
        """Whether it is still one to watch."""
        stat = self._procfs.stat(self.pid)
        if not stat or stat.start_ticks != self.stat.start_ticks or stat.command == PROCESS_NAME:
            os.close(self._statm)
            return False
        if stat.command != self.stat.command:  # It has run another program since.
            self._script = Lookup(lambda: self._procfs.script(self.pid))
        self.stat = stat
        return True


class Tree:
    def __init__(self, watch: Watch) -> None:
        self.members: dict[int, Member] = {}
        self.ended: list[Member] = []
        self.peak_host: int | None = None
        self._watch, self._procfs = watch, ProcFs()
        self._known: set[int] = set()
        self._shared: Lookup[bool] | None = None
        self._shared_due = 0.0
        if watch.itself and (stat := self._procfs.stat(watch.pid)):
            self._admit(watch.pid, stat)

    def _admit(self, pid: int, stat: Stat) -> None:
        with contextlib.suppress(OSError):
            self.members[pid] = Member(self._procfs, pid, stat)

    def meet(self, pids: Iterable[int]) -> None:
        """Make sure that these, which the driver lists, have been considered."""
        if self._watch.descendants and not self._known.issuperset(pids):
            self.refresh()
            self._known.update(pids)

    def refresh(self) -> None:
        """Find who has come and gone. A member stays one when its parent ends."""
        for member in list(self.members.values()):
            if not member.refresh():
                self._retire(self.members.pop(member.pid))
        if not self._watch.descendants:
            return
        pids = self._procfs.pids()
        newcomers = {pid: stat for pid in pids - self._known if (stat := self._procfs.stat(pid))}
        self._known = pids
        parents = {*self.members, *(() if self._watch.itself else (self._watch.pid,))}
        while parents := {
            pid
            for pid, stat in newcomers.items()
            if stat.parent in parents and pid not in self.members and stat.command != PROCESS_NAME
        }:
            for pid in parents:
                self._admit(pid, newcomers.pop(pid))

    def _retire(self, member: Member) -> None:
        self.ended.append(member)
        host_only = [each for each in self.ended if each.peak_gpu is None]
        if len(host_only) > _MOST_ENDED:
            self.ended.remove(min(host_only, key=lambda each: each.peak_host or 0))

    def measure_host(self, wait: bool = False) -> None:
        if self._watch.host == "rss":
            self._count({member: member.rss() for member in self.members.values()})
            return
        is_due = wait or time.monotonic() > self._shared_due
        if self._watch.host and is_due and (self._shared is None or self._shared.done):
            members = list(self.members.values())  # Read in a thread, so that the GPUs stay watched.
            self._shared = Lookup(lambda: self._measure_shared(members), _PSS_SECONDS if wait else 0)
            self._shared_due = time.monotonic() + _PSS_SECONDS

    def _measure_shared(self, members: list[Member]) -> bool:
        field = f"{self._watch.host}_bytes"
        readings = {member: self._procfs.shared_memory(member.pid) for member in members}
        self._count({member: getattr(shared, field) for member, shared in readings.items() if shared})
        return True

    def _count(self, sizes: dict[Member, int]) -> None:
        for member, size in sizes.items():
            if size > (member.peak_host or 0):
                member.peak_host = size
        self.peak_host = highest(self.peak_host, sum(sizes.values()) or None)
