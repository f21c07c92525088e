"""Each workload's peaks, and its counters for accounting."""

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter

from gpumemd.accounting.series import WindowPeak
from gpumemd.accounting.tallies import PlaceTally
from gpumemd.accounting.tracked import TrackedGpu, TrackedHolding
from gpumemd.model import Owner
from gpumemd.sampling.readings import total


def utilization_of(holdings: Iterable[TrackedHolding]) -> float | None:
    whole = None
    for holding in holdings:
        if holding.utilization is None:
            return None
        whole = (whole or 0.0) + holding.utilization
    return whole and min(round(whole, 4), 1.0)


def idle_memory_of(holdings: Iterable[TrackedHolding], idle_after: float) -> tuple[int | None, int | None]:
    """What the long-idle processes hold, and for how long the largest of them has been idle."""
    known = [
        (each.memory.value, idle) for each in holdings if (idle := each.process.idle_seconds) is not None
    ]
    long_idle = [(size, int(idle)) for size, idle in known if idle >= idle_after]
    _, seconds = max(long_idle, key=lambda each: each[0] or 0, default=(None, None))
    return total(size for size, _ in long_idle) if known else None, seconds


def count_sample(tally: PlaceTally, holdings: list[TrackedHolding], seconds: float, when: float) -> None:
    longest, size = 0.0, 0
    for holding in holdings:
        longest = max(longest, when - holding.since)
        size += holding.memory.value or 0
    tally.count(max(min(seconds, longest), 0), size, utilization_of(holdings))


class WorkloadOnGpu:
    def __init__(self, gpu: TrackedGpu, window: float) -> None:
        self.holdings: list[TrackedHolding] = []
        self.memory = WindowPeak(window)
        self.tally = PlaceTally(gpu=gpu.index)


class Workloads:
    """A workload outlasts its processes for as long as its peak does."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._by_gpu: dict[TrackedGpu, dict[Owner, WorkloadOnGpu]] = {}
        self.over_all_gpus: dict[Owner, WindowPeak] = {}

    def on(self, gpu: TrackedGpu) -> Iterator[tuple[Owner, WorkloadOnGpu]]:
        return iter(self._by_gpu.get(gpu, {}).items())

    def regroup(self, gpu: TrackedGpu, when: float) -> None:
        workloads = self._by_gpu.setdefault(gpu, {})
        for workload in workloads.values():
            workload.holdings = []
        for owner, holdings in itertools.groupby(gpu.holdings.values(), attrgetter("process.workload")):
            workload = workloads.get(owner) or workloads.setdefault(owner, WorkloadOnGpu(gpu, self._window))
            workload.holdings += holdings
        for owner, workload in list(workloads.items()):
            size = total(each.memory.value for each in workload.holdings) if workload.holdings else None
            if size != workload.memory.value:
                workload.memory.set(when, size)
                self._sum_over_gpus(owner, when)
            if not workload.holdings and workload.memory.peak(when) is None:
                del workloads[owner]

    def _sum_over_gpus(self, owner: Owner, when: float) -> None:
        parts = [each[owner].memory.value for each in self._by_gpu.values() if owner in each]
        known = [size for size in parts if size is not None]
        if owner not in self.over_all_gpus:
            self.over_all_gpus[owner] = WindowPeak(self._window)
        self.over_all_gpus[owner].set(when, sum(known) if known else None)

    def touch(self, holding: TrackedHolding, size: int, when: float) -> None:
        owner = holding.process.workload
        if workload := self._by_gpu.get(holding.gpu, {}).get(owner):
            workload.memory.touch(when, size)
        if over_all := self.over_all_gpus.get(owner):
            over_all.touch(when, size)

    def count(self, gpu: TrackedGpu, seconds: float, when: float) -> None:
        for _, workload in self.on(gpu):
            if workload.holdings:
                count_sample(workload.tally, workload.holdings, seconds, when)

    def refresh(self, gpus: Iterable[TrackedGpu], now: float) -> None:
        """An owner's name can come late."""
        for gpu in gpus:
            self.regroup(gpu, now)
        self.over_all_gpus = {
            owner: memory for owner, memory in self.over_all_gpus.items() if memory.peak(now) is not None
        }
