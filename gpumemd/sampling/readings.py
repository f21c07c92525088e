"""What the daemon and a sampler tell each other. Times are `time.monotonic()`, which processes share."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

Sizes = dict[int, int | None]
"""Bytes by PID. None is a process whose size the driver does not know."""

PidMatch = Literal["same", "translated", "foreign"]
"""Whether the driver's PIDs are ours: for certain, by its translation into our namespace, or not."""


class SharedMemory(NamedTuple):
    pss_bytes: int
    uss_bytes: int


def total(sizes: Iterable[int | None]) -> int | None:
    """The sum, which is unknown if any part is."""
    result = 0
    for size in sizes:
        if size is None:
            return None
        result += size
    return result


def remainder(whole: int | None, part: int | None) -> int | None:
    """What is left. A negative rest comes from readings of different moments, and so is unknown."""
    return None if whole is None or part is None or part > whole else whole - part


def highest(*values: int | None) -> int | None:
    result = None
    for value in values:
        if value is not None and (result is None or value > result):
            result = value
    return result


class Assignment(NamedTuple):
    """A sampler's orders: one GPU `only`, or all but those to `skip`. A call may take `patience` seconds.

    A `frugal` sampler rations its lists of processes, and looks less often at a GPU that is empty.
    """

    interval: float
    watch_interval: float
    enable_accounting: bool
    patience: float
    sensors: bool = True
    utilization: bool = True
    frugal: bool = False
    only: int | None = None
    skip: frozenset[int] = frozenset()

    def covers(self, gpu: int) -> bool:
        return gpu not in self.skip if self.only is None else gpu == self.only


class SampleNow(NamedTuple):
    """The parent cannot wait for the next sample."""


class DriverStarted(NamedTuple):
    version: str | None


class DriverFailed(NamedTuple):
    reason: str
    access_lost: bool = False
    is_ours: bool = False  # The sampler cannot be started, or its own code failed.


class GpuOpened(NamedTuple):
    gpu: int
    uuid: str
    name: str | None
    pci_bus_id: str | None


class GpuFailed(NamedTuple):
    gpu: int
    reason: str


class SamplerError(NamedTuple):
    """A fault of our own code, which is no fault of a GPU."""

    details: str


class Xid(NamedTuple):
    uuid: str
    code: int


class Notice(NamedTuple):
    """Something for the log."""

    text: str


class Level(NamedTuple):
    """One GPU's memory at one moment. `processes` is None if they could not be listed."""

    uuid: str
    time: float
    used: int | None
    processes: Sizes | None
    unattributed: int | None

    def shows_the_same(self, other: "Level") -> bool:
        return self._replace(time=other.time) == other


class Levels(NamedTuple):
    """Each change that the watcher saw since the last message."""

    changes: list[Level]


class Memory(NamedTuple):
    capacity: int | None
    used: int | None
    free: int | None
    driver_reserved: int | None


class MigReading(NamedTuple):
    uuid: str
    memory: Memory | None
    pids: list[int]
    profile: str | None = None


class GpuReading(NamedTuple):
    level: Level
    memory: Memory | None
    unified: bool
    sensors: dict[str, Any]
    utilization: dict[int, float]
    lifetime_peaks: dict[int, int]
    mig: list[MigReading]
    is_numa_node: bool = False


class Sample(NamedTuple):
    """A full reading of each GPU. The levels in them have been sent as changes before."""

    gpus: list[GpuReading]
    last_look: float
    longest_gap: float


Message = DriverStarted | DriverFailed | GpuOpened | GpuFailed | SamplerError | Xid | Notice | Levels | Sample
