"""The host memory of a tree of processes with shared pages counted once, from no read that stalls them."""

from collections.abc import Mapping

from gpumemd.sampling.host.cgroup_memory import MemoryCgroup
from gpumemd.sampling.host.forked_memory import ForkedMemory
from gpumemd.sampling.host.procfs import PAGE_BYTES, ProcFs, Resident, Stat

_FEWEST_FAULTS = 32  # A child with fewer has no pages of its own, as between vfork and exec.
_TOLERANCE = 0.05


def without_borrowers(stats: Mapping[int, Stat]) -> dict[int, Stat]:
    """A child that runs in its parent's memory shows all of that as its own."""
    return {
        pid: stat
        for pid, stat in stats.items()
        if not (stat.forked and stat.minor_faults < _FEWEST_FAULTS and stat.parent in stats)
    }


class TreeEstimate:
    def __init__(self, procfs: ProcFs) -> None:
        self._procfs = procfs
        self._inherited: dict[int, int] = {}  # By forked child: its parent's anonymous bytes at their lowest.
        self._residents: dict[int, tuple[tuple[int, ...], Resident]] = {}
        self._shared_elsewhere: int | None = None
        self._forked = ForkedMemory(procfs)

    def measure(self, stats: Mapping[int, Stat], cgroup: MemoryCgroup | None) -> int:
        """`cgroup` is the one that the tree is in, perhaps with others."""
        if len(stats) == 1:
            return next(iter(stats.values())).rss_bytes
        self._residents = {pid: self._resident(pid, stat) for pid, stat in stats.items()}
        sizes = {pid: resident for pid, (_, resident) in self._residents.items()}
        self._inherited = {
            pid: min(sizes[stat.parent].anonymous, self._inherited.get(pid, sizes[pid].anonymous))
            for pid, stat in stats.items()
            if stat.forked and stat.parent in sizes
        }
        anonymous = self._anonymous(stats, {pid: size.anonymous for pid, size in sizes.items()}, cgroup)
        libraries = max((size.file for size in sizes.values()), default=0)
        return anonymous + libraries + self._shared([size.shared for size in sizes.values()])

    def _resident(self, pid: int, stat: Stat) -> tuple[tuple[int, ...], Resident]:
        """Its status is read again only when it has gained or lost pages."""
        version, known = (stat.start_ticks, stat.rss_bytes, stat.minor_faults), self._residents.get(pid)
        if known and known[0] == version:
            return known
        return version, self._procfs.resident(pid) or Resident(stat.rss_bytes, 0, 0)

    def _anonymous(
        self, stats: Mapping[int, Stat], sizes: dict[int, int], cgroup: MemoryCgroup | None
    ) -> int:
        """A forked child owns what it has written to since, and each first write is a fault.

        A worker that maps new memory for each batch faults without end, so that bound is checked by another.
        """
        elders = sum(size for pid, size in sizes.items() if pid not in self._inherited)
        least = most = 0
        for pid, inherited in self._inherited.items():
            grown = max(sizes[pid] - inherited, 0)
            least += grown
            most += min(max(stats[pid].minor_faults * PAGE_BYTES, grown), sizes[pid])
        tolerance = _TOLERANCE * (elders + least)
        if most - least > 2 * tolerance and (bound := self._forked.at_most(cgroup, tolerance)) is not None:
            most = min(most, max(bound, least))
        return elders + most

    def _shared(self, sizes: list[int]) -> int:
        """Between the largest and the sum, as far as the machine's shared memory has grown."""
        largest = max(sizes, default=0)
        if self._shared_elsewhere is None or sum(sizes) > largest:
            on_machine = self._procfs.machine_shared_bytes()
            if self._shared_elsewhere is None:
                self._shared_elsewhere = on_machine - largest
            return max(largest, min(on_machine - self._shared_elsewhere, sum(sizes)))
        return largest
