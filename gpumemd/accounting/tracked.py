"""The live state of GPUs and processes, from which snapshots and incidents are made."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from gpumemd.accounting.growth import Growth
from gpumemd.accounting.series import Trace
from gpumemd.accounting.tallies import PlaceTally, ProcessTally
from gpumemd.model import Owner
from gpumemd.protocol import uuid_key
from gpumemd.sampling.host.records import NOBODY, HostJob, HostProcess
from gpumemd.sampling.readings import GpuReading, Level, MigReading, highest, total


class PoolSum(NamedTuple):
    """A process's top-level pools on one GPU, read at `at`. They have reserved this much `since` then.

    The peaks count the allocators' marks. `is_dated` is false if `at` is only when the report arrived.
    """

    reserved: int
    used: int
    graph: int
    peak_used: int
    peak_reserved: int | None
    limit: int | None
    since: float
    at: float
    is_dated: bool

    def plus(self, other: "PoolSum | None") -> "PoolSum":
        if other is None:
            return self
        return PoolSum(
            self.reserved + other.reserved,
            self.used + other.used,
            self.graph + other.graph,
            self.peak_used + other.peak_used,
            total([self.peak_reserved, other.peak_reserved]),
            total([self.limit, other.limit]),
            max(self.since, other.since),
            max(self.at, other.at),
            self.is_dated and other.is_dated,
        )


class TrackedProcess:
    """A process that the driver lists. It has no `host` side if its PID cannot be found here."""

    def __init__(self, pid: int, host: HostProcess | None, tally: ProcessTally) -> None:
        self.pid, self.host, self.tally = pid, host, tally
        self.holdings: dict[TrackedGpu, TrackedHolding] = {}
        self.explained_until = -math.inf  # As a victim or a culprit, its end on a full GPU is no news.

    @property
    def name(self) -> str | None:
        return self.host.name if self.host else None

    @property
    def owner(self) -> Owner:
        return self.host.owner if self.host else NOBODY

    @property
    def workload(self) -> Owner:
        return self.host.workload if self.host else NOBODY

    @property
    def job(self) -> HostJob | None:
        return self.host.job if self.host else None

    @property
    def gpu_memory(self) -> int | None:
        return total(holding.memory.value for holding in self.holdings.values())

    @property
    def idle_seconds(self) -> float | None:
        """For how long it has run no kernel on any of its GPUs."""
        is_known = all(holding.utilization is not None for holding in self.holdings.values())
        return self.tally.idle_seconds if is_known else None


class TrackedHolding:
    """One process on one GPU. `baseline` is what it held when watching began: 0 if it came later."""

    def __init__(
        self, process: TrackedProcess, gpu: "TrackedGpu", window: float, since: float, baseline: int | None
    ) -> None:
        self.process, self.gpu = process, gpu
        self.memory = Trace(window)
        self.since = self.changed_at = since
        self.baseline = baseline
        self.mig_uuid: str | None = None
        self.driver_mark: int | None = None
        self.utilization: float | None = None
        self.pools: PoolSum | None = None
        self.matched: tuple[int, int] | None = None  # Its size and its pools' at one and the same moment.
        self.growth = Growth()

    @property
    def tally(self) -> PlaceTally:
        places, uuid = self.process.tally.places, self.gpu.uuid or ""
        if uuid not in places:
            places[uuid] = PlaceTally(gpu=self.gpu.index, uuid=uuid)
        return places[uuid]

    def note_peak(self, size: int | None) -> None:
        tally, process = self.tally, self.process
        tally.peak_bytes = highest(tally.peak_bytes, size)
        process.tally.peak_gpu_bytes = highest(process.tally.peak_gpu_bytes, process.gpu_memory, size)


class Moment(NamedTuple):
    """A level with its holdings. It was `received` later than it was read if the engine was held up."""

    level: Level
    holdings: dict[int, TrackedHolding]
    received: float

    def size_of(self, holding: TrackedHolding) -> int | None:
        pid = holding.process.pid
        return (self.level.processes or {}).get(pid) if self.holdings.get(pid) is holding else None


class TrackedGpu:
    def __init__(self, index: int, window: float) -> None:
        self.index = index
        self.uuid: str | None = None
        self.name: str | None = None
        self.pci_bus_id: str | None = None
        self.reading: GpuReading | None = None  # None while it is down.
        self.problem: str | None = None
        self.last_look = 0.0
        self.longest_gap = 0.0  # Between looks, in its last sample.
        self.level: Level | None = None
        self.holdings: dict[int, TrackedHolding] = {}  # Replaced, never changed: moments share it.
        self.recent: deque[Moment] = deque()
        self.used = Trace(window)
        self.unattributed = Trace(window)
        self.oom_events = 0
        self.xid_events = 0
        self.last_xids: dict[int, float] = {}
        self.allocated_to: tuple[str, ...] = ()
        self.usable_bytes: int | None = None  # Its capacity, less what the driver reserves.

    def instance(self, uuid: str | None) -> MigReading | None:
        """The MIG instance with this UUID. Compute instances that share memory count as their first."""
        first = None
        for each in self.reading.mig if self.reading and uuid else ():
            first = each if each.memory or not first else first
            if uuid and uuid_key(each.uuid) == uuid_key(uuid):
                return first if first.memory else each
        return None

    def usable_in(self, mig_uuid: str | None) -> int | None:
        if not mig_uuid:
            return self.usable_bytes
        instance = self.instance(mig_uuid)
        return total([instance.memory.used, instance.memory.free]) if instance and instance.memory else None

    def free_in(self, mig_uuid: str | None) -> int | None:
        if instance := self.instance(mig_uuid):
            return instance.memory.free if instance.memory else None
        usable, used = self.usable_bytes, self.used.value
        return None if usable is None or used is None else max(usable - used, 0)

    def moments_between(self, start: float, end: float) -> Iterator[Moment]:
        """The levels that held at any time in this span, latest first."""
        for moment in reversed(self.recent):
            if moment.level.time <= end:
                yield moment
            if moment.level.time <= start:
                return
