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
        self._listed_at, self._listed_up_to = -math.inf, 0
        self._newest = range(0)  # The PIDs that were new at the last refresh.

    def refresh(self) -> None:
        for pid in self._candidates() - self._parents.keys():
            if (stat := self._procfs.stat(pid)) and not stat.is_thread:
                self._parents[pid] = stat.parent
                self._children.setdefault(stat.parent, set()).add(pid)

    def _candidates(self) -> set[int]:
        now, end, earlier = time.monotonic(), (self._procfs.last_pid() or 0) + 1, self._newest
        self._newest = range(max(earlier.stop, end - _MOST_UNLISTED_PIDS), end)
        are_few = 1 < earlier.stop <= end <= self._listed_up_to + _MOST_UNLISTED_PIDS
        # A known PID among the new ones may have another owner by now.
        if (
            are_few
            and now < self._listed_at + _LIST_SECONDS
            and self._parents.keys().isdisjoint(self._newest)
        ):
            return {*earlier, *self._newest}  # Twice, since a PID is given out before its process shows.
        pids = self._procfs.pids()
        self._listed_at, self._listed_up_to = now, end
        for pid in self._parents.keys() - pids:
            self._forget(pid)
        return pids

    def _forget(self, pid: int) -> None:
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
