"""Follows one job on the host: its members, their memory, and kills by the OOM killer."""

import signal
import time
from collections import deque
from collections.abc import Callable

from gpumemd.sampling.children.process import OWN_PROCESS_NAMES, spawned
from gpumemd.sampling.host.background import BackgroundReader, PendingRead
from gpumemd.sampling.host.cgroup_memory import MemoryCgroup
from gpumemd.sampling.host.forest import Forest
from gpumemd.sampling.host.process import ProcessReader
from gpumemd.sampling.host.procfs import ProcFs, Stat
from gpumemd.sampling.host.records import HostJob, HostKill, HostProcess
from gpumemd.sampling.host.tree_memory import TreeEstimate, without_borrowers
from gpumemd.sampling.readings import SharedMemory

_PSS_SECONDS = 1.0  # Each read stalls the process's own `mmap` calls.
_KILL_SECONDS = 5.0  # The kernel counts a kill at once, but a large victim takes a while to go.
_KILLED = 128 + signal.SIGKILL
_LEAST_VICTIM_SHARE = 0.05  # The OOM killer picks the largest, so a small process just ended.


class JobMeter:
    """`readers` are the members. Those that `add` was given bring their descendants, if `with_children`."""

    def __init__(self, job: HostJob, procfs: ProcFs, with_children: bool = True) -> None:
        self.job, self.with_children = job, with_children
        self.readers: dict[int, ProcessReader] = {}
        self.outside_root: int | None = None  # Its descendants are members, and it is none.
        self._procfs = procfs
        self._estimate = TreeEstimate(procfs)
        self._cgroup: MemoryCgroup | None = None
        self._owns_cgroup = False
        self._kills_seen = self._unexplained_kills = 0
        self._killed_at = 0.0
        self._lately_departed: deque[tuple[float, HostProcess]] = deque(maxlen=64)
        self._shared: PendingRead[dict[int, SharedMemory | None]] | None = None
        self._shared_due = 0.0
        self._background = BackgroundReader()

    def add(self, reader: ProcessReader) -> None:
        self.readers[reader.process.pid] = reader
        self.job.members[reader.process.pid] = reader.process
        self.job.ended = False

    def remove(self, pid: int) -> None:
        self.readers.pop(pid, None)
        self.job.members.pop(pid, None)

    def watch_cgroup(self, cgroup: MemoryCgroup | None, is_own: bool) -> None:
        """One that is shared with others still tells of kills."""
        if cgroup and not self._cgroup:
            self._cgroup, self._owns_cgroup, self._kills_seen = cgroup, is_own, cgroup.oom_kills() or 0
            if is_own:
                self.job.measure = "working_set"

    def find_members(self, forest: Forest, open_reader: Callable[[int], ProcessReader | None]) -> None:
        roots = [*self.readers, *filter(None, [self.outside_root])] if self.with_children else []
        for pid in forest.descendants(roots):
            reader = None if pid in spawned else open_reader(pid)
            if reader and not reader.process.ended and reader.stat.command not in OWN_PROCESS_NAMES:
                self.add(reader)

    def measure(self, wait: bool = False) -> None:
        """From the members' last readings. With `wait`, PSS and USS are read now."""
        job, now = self.job, time.monotonic()
        job.departed = [each.process for each in self.readers.values() if each.process.ended]
        self._lately_departed.extend((now, process) for process in job.departed)
        for pid, reader in list(self.readers.items()):
            if reader.process.ended or reader.stat.command in OWN_PROCESS_NAMES:
                self.remove(pid)
        stats = without_borrowers({pid: reader.stat for pid, reader in self.readers.items()})
        working_set = self._cgroup.working_set() if self._cgroup and self._owns_cgroup else None
        job.ended = not self.readers and (working_set is None or not job.can_resume)

        if job.measure in ("pss", "uss"):
            self._measure_shared(list(stats), now, wait)
        elif job.measure:
            self._note_sizes({pid: stat.rss_bytes for pid, stat in stats.items()})
            job.memory_bytes = (working_set if self._owns_cgroup else self._sum(stats)) or None
        if self._cgroup and working_set is not None:
            job.limit_bytes = self._cgroup.limit()

    def _sum(self, stats: dict[int, Stat]) -> int:
        if self.job.measure == "rss":
            return sum(stat.rss_bytes for stat in stats.values())
        return self._estimate.measure(stats, self._cgroup)

    def _note_sizes(self, sizes: dict[int, int]) -> None:
        for pid, size in sizes.items():
            if (member := self.job.members.get(pid)) and size > (member.peak_bytes or 0):
                member.peak_bytes = size

    def _measure_shared(self, pids: list[int], now: float, wait: bool) -> None:
        if wait or (not self._shared and now > self._shared_due):
            self._take_shared()
            self._shared_due = now + _PSS_SECONDS
            self._shared = self._background.start(
                lambda: {pid: self._procfs.shared_memory(pid) for pid in pids}, _PSS_SECONDS if wait else 0
            )
        self._take_shared()

    def _take_shared(self) -> None:
        if self._shared and self._shared.done:
            readings, self._shared = self._shared.value or {}, None
            field = f"{self.job.measure}_bytes"
            sizes = {pid: getattr(reading, field) for pid, reading in readings.items() if reading}
            self._note_sizes(sizes)
            self.job.memory_bytes = sum(sizes.values()) or None

    def find_kills(self, kills_on_machine: int | None, is_last_look: bool = False) -> None:
        """Given how many kills the whole machine has had since the last call, if it tells."""
        now, self.job.kills, new = time.monotonic(), [], 0
        if kills_on_machine != 0:
            counted = self._cgroup.oom_kills() if self._cgroup else None
            # A container's cgroup goes with its last process, and then only the machine's count is left.
            new = kills_on_machine or 0 if counted is None else counted - self._kills_seen
            self._owns_cgroup &= counted is not None
            self._kills_seen = counted or self._kills_seen
            if new > 0:
                self._unexplained_kills, self._killed_at = self._unexplained_kills + new, now
        if not self._unexplained_kills:
            return
        victim, is_overdue = self._likely_victim(now), now > self._killed_at + _KILL_SECONDS
        # The kernel counts a kill before its victim shows any sign of it.
        may_show = self._is_anyone_exiting() or (new > 0 and self.readers and not is_last_look)
        if victim or (self._owns_cgroup and (is_overdue or not may_show)):
            is_certain = self._owns_cgroup or (victim is not None and victim.status == _KILLED)
            count = self._unexplained_kills if self._owns_cgroup else 1
            limit = (self._cgroup and self._cgroup.limit()) or self.job.limit_bytes
            self.job.kills = [HostKill(victim, count, limit, not is_certain)]
            self._lately_departed.clear()
        if self.job.kills or is_overdue:
            self._unexplained_kills = 0

    def _is_anyone_exiting(self) -> bool:
        return any(member.exiting for member in self.job.members.values())

    def _likely_victim(self, now: float) -> HostProcess | None:
        departed = [process for when, process in self._lately_departed if when > now - _KILL_SECONDS]
        whole = sum(each.peak_bytes or 0 for each in (*departed, *self.job.members.values()))
        suspects = [
            each
            for each in departed
            if each.status == _KILLED
            or (each.status is None and self._cgroup and (each.peak_bytes or 0) > _LEAST_VICTIM_SHARE * whole)
        ]
        return max(suspects, key=lambda each: (each.status == _KILLED, each.peak_bytes or 0), default=None)
