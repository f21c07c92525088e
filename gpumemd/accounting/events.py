"""What the node and the registry of clients tell the rest of the engine, as it happens."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from gpumemd.accounting.tracked import TrackedGpu, TrackedHolding, TrackedProcess

if TYPE_CHECKING:
    from gpumemd.accounting.clients import TrackedClient, TrackedPool
    from gpumemd.reports import OomReport


class ProcessAppeared(NamedTuple):
    """It is on a GPU, and its host side is known."""

    process: TrackedProcess


class LevelChanged(NamedTuple):
    """`changed` are the holdings that came, went or have another size. Often only the total is new."""

    gpu: TrackedGpu
    when: float
    changed: list[TrackedHolding]


class MarkRose(NamedTuple):
    """The driver's own mark shows a peak that the watcher may have missed."""

    holding: TrackedHolding
    size: int
    when: float


class GpusSampled(NamedTuple):
    """These GPUs were watched for the `seconds` up to `when`."""

    gpus: list[TrackedGpu]
    seconds: float
    when: float


class HoldingEnded(NamedTuple):
    holding: TrackedHolding
    when: float


class ProcessLeft(NamedTuple):
    """It has left its last GPU."""

    process: TrackedProcess
    when: float


class GpuLost(NamedTuple):
    gpu: TrackedGpu
    reason: str


class XidRaised(NamedTuple):
    gpu: TrackedGpu
    code: int


class PoolsChanged(NamedTuple):
    client: "TrackedClient"


class PoolEnded(NamedTuple):
    client: "TrackedClient"
    pool: "TrackedPool"
    when: float


class AllocationFailed(NamedTuple):
    client: "TrackedClient"
    report: "OomReport"


class LogLine(NamedTuple):
    text: str
    is_warning: bool = True


Event = (
    ProcessAppeared
    | LevelChanged
    | MarkRose
    | GpusSampled
    | HoldingEnded
    | ProcessLeft
    | GpuLost
    | XidRaised
    | PoolsChanged
    | PoolEnded
    | AllocationFailed
    | LogLine
)
Emit = Callable[[Event], None]
