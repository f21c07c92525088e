"""The live state of GPUs and processes, from which snapshots and incidents are made."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from gpumemd.accounting.series import Trace, WindowPeak
from gpumemd.model import Owner
from gpumemd.sampling.host.background import Lookup
from gpumemd.sampling.host.identity import Identity
from gpumemd.sampling.host.procfs import ProcFs, SharedMemory
from gpumemd.sampling.readings import GpuReading, Level, highest, total

NOBODY = Owner()
_PSS_SECONDS = 15.0  # Each read stalls the process for a moment.


class TrackedProcess:
    """A process that the driver lists. It has no identity if its PID cannot be found here."""

    def __init__(self, pid: int, identity: Identity | None) -> None:
        self.pid, self.identity = pid, identity
        self.first_seen_at = time.time()
        self.holdings: dict[TrackedGpu, TrackedHolding] = {}
        self.gpus_used: set[int] = set()
        self.rss: int | None = None
        self.shared: SharedMemory | None = None
        self.peak_gpu: int | None = None
        self.peak_host: int | None = None
        self._utilization_sum, self._utilization_count = 0.0, 0
        self._shared_lookup: Lookup[SharedMemory] | None = None
        self._shared_due = 0.0
        if identity and not identity.stat.zombie:
            self.rss = self.peak_host = identity.stat.rss_bytes

    @property
    def name(self) -> str | None:
        return self.identity.name if self.identity else None

    @property
    def owner(self) -> Owner:
        return self.identity.owner if self.identity else NOBODY

    @property
    def workload(self) -> Owner:
        return self.identity.workload if self.identity else NOBODY

    @property
    def gpu_memory(self) -> int | None:
        return total(holding.memory.value for holding in self.holdings.values())

    @property
    def mean_utilization(self) -> float | None:
        return self._utilization_sum / self._utilization_count if self._utilization_count else None

    def count_utilization(self, ratio: float) -> None:
        self._utilization_sum += ratio
        self._utilization_count += 1

    def refresh(self) -> bool:
        """Read its host memory. Returns whether it is still there."""
        stat = self.identity.refresh() if self.identity else None
        self.rss = stat.rss_bytes if stat and not stat.zombie and stat.rss_bytes else None
        self.peak_host = highest(self.peak_host, self.rss)
        return stat is not None

    def refresh_shared(self, procfs: ProcFs, now: float) -> None:
        lookup = self._shared_lookup
        if lookup and (lookup.done or now > self._shared_due):
            self.shared = lookup.value
        if now > self._shared_due and (not lookup or lookup.done):
            self._shared_lookup = Lookup(lambda: procfs.shared_memory(self.pid), wait_seconds=0)
            self._shared_due = now + _PSS_SECONDS

    def has_just_started(self, seconds: float) -> bool:
        return self.identity is not None and self.identity.stat.age_seconds < seconds


class TrackedHolding:
    """One process on one GPU. `baseline` is what it held when watching began: 0 if it came later."""

    def __init__(self, process: TrackedProcess, window: float, since: float, baseline: int | None) -> None:
        self.process = process
        self.memory = Trace(window)
        self.since, self.baseline = since, baseline
        self.lifetime_peak: int | None = None


class Moment(NamedTuple):
    level: Level
    holdings: dict[int, TrackedHolding]


class TrackedGpu:
    def __init__(self, index: int, window: float) -> None:
        self.index = index
        self.uuid: str | None = None
        self.name: str | None = None
        self.pci_bus_id: str | None = None
        self.reading: GpuReading | None = None  # None while it is down.
        self.problem: str | None = None
        self.last_look: float | None = None
        self.longest_gap = 0.0  # Between looks, in its last sample.
        self.level: Level | None = None
        self.holdings: dict[int, TrackedHolding] = {}  # Replaced, never changed: moments share it.
        self.recent: deque[Moment] = deque()
        self.used = Trace(window)
        self.unattributed = Trace(window)
        self.workloads: dict[Owner, WindowPeak] = {}
        self.oom_events = 0
        self.xid_events = 0
        self.usable_bytes: int | None = None  # Its capacity, less what the driver reserves.
        self._window = window

    def members(self) -> dict[Owner, list[TrackedHolding]]:
        by_workload: dict[Owner, list[TrackedHolding]] = {}
        for holding in self.holdings.values():
            by_workload.setdefault(holding.process.workload, []).append(holding)
        return by_workload

    def sum_workloads(self, time: float) -> None:
        members = self.members()
        for owner in members.keys() - self.workloads.keys():
            self.workloads[owner] = WindowPeak(self._window)
        for owner, peak in list(self.workloads.items()):
            if holdings := members.get(owner):
                peak.set(time, total(holding.memory.value for holding in holdings))
            else:
                peak.set(time, None)
                if peak.peak(time) is None:
                    del self.workloads[owner]

    def moments_between(self, start: float, end: float) -> Iterator[Moment]:
        """The levels that held at any time in this span, latest first."""
        for moment in reversed(self.recent):
            if moment.level.time <= end:
                yield moment
            if moment.level.time <= start:
                return
