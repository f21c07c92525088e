"""Who descends from whom. An orphan stays with the parent under which it was first seen."""

from collections.abc import Collection, Iterator

from gpumemd.sampling.host.procfs import ProcFs


class Forest:
    def __init__(self, procfs: ProcFs) -> None:
        self._procfs = procfs
        self._parents: dict[int, int] = {}
        self._children: dict[int, set[int]] = {}

    def refresh(self) -> None:
        pids = self._procfs.pids()
        for pid in self._parents.keys() - pids:
            self._forget(pid)
        for pid in pids - self._parents.keys():
            if stat := self._procfs.stat(pid):
                self._parents[pid] = stat.parent
                self._children.setdefault(stat.parent, set()).add(pid)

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
