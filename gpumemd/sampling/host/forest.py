"""Who descends from whom. An orphan stays with the parent under which it was first seen."""

import math
import time
from collections.abc import Collection, Iterator

from gpumemd.sampling.host.procfs import ProcFs

_MOST_UNLISTED_PIDS = 32
_LIST_SECONDS = 30.0


class Forest:
    """PIDs are given out in order. While few are, it tries just those, and forgets the dead only later."""

    def __init__(self, procfs: ProcFs) -> None:
        self._procfs = procfs
        self._parents: dict[int, int] = {}
        self._children: dict[int, set[int]] = {}
        self._start_ticks: dict[int, int] = {}
        self._listed_at, self._listed_up_to = -math.inf, 0
        self._next_pid = 0
        self._newest = range(0)  # The PIDs that were new at the last refresh.

    def refresh(self) -> None:
        now, last_pid = time.monotonic(), self._procfs.last_pid()
        first, end = self._next_pid, 0 if last_pid is None else last_pid + 1
        earlier, self._newest = self._newest, range(max(first, end - _MOST_UNLISTED_PIDS), end)
        are_few = 0 < first <= end <= self._listed_up_to + _MOST_UNLISTED_PIDS
        if are_few and now < self._listed_at + _LIST_SECONDS:
            pids = {*earlier, *self._newest}  # Twice, since a PID is given out before its process shows.
        else:
            pids, self._listed_at, self._listed_up_to = self._procfs.pids(), now, end
            for pid in self._parents.keys() - pids:
                self._forget(pid)
        self._next_pid = end
        for pid in pids:
            may_be_reused = first <= pid < end if first <= end else not end <= pid < first
            if may_be_reused or pid in earlier or pid not in self._parents:
                self._read(pid)

    def _read(self, pid: int) -> None:
        stat = self._procfs.stat(pid)
        if pid in self._parents and not (stat and stat.start_ticks == self._start_ticks[pid]):
            self._forget(pid)
        if stat and not stat.is_thread and pid not in self._parents:
            self._parents[pid], self._start_ticks[pid] = stat.parent, stat.start_ticks
            self._children.setdefault(stat.parent, set()).add(pid)

    def _forget(self, pid: int) -> None:
        del self._start_ticks[pid]
        parent, orphans = self._parents.pop(pid), self._children.pop(pid, set())
        if siblings := (self._children.pop(parent, set()) - {pid}) | orphans:
            self._children[parent] = siblings
        self._parents.update(dict.fromkeys(orphans, parent))

    def descendants(self, roots: Collection[int]) -> Iterator[int]:
        seen, unvisited = set(roots), list(roots)
        while unvisited:
            children = self._children.get(unvisited.pop(), set()) - seen
            seen |= children
            unvisited += children
            yield from children
