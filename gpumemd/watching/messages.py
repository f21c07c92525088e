"""What the library asks its sampler, and the answers. It loads no NVML, so a job may import it."""

from typing import Literal, NamedTuple

TreeMeasure = Literal["estimate", "rss", "pss", "uss"]


class Watch(NamedTuple):
    """Track the peaks of the process itself, of its descendants, or of both."""

    pid: int
    itself: bool
    descendants: bool
    interval: float
    host: TreeMeasure | None


class AskPeaks(NamedTuple):
    """Only the `last` waits for a fresh PSS or USS, since reading those stalls the job."""

    last: bool


class AskUsage(NamedTuple):
    pid: int


class Leave(NamedTuple):
    """It is the one request that has no answer."""


Request = Watch | AskPeaks | AskUsage | Leave


class GpuPeak(NamedTuple):
    """`peak_bytes` is that of the watched processes, `device_peak_bytes` that of the whole GPU."""

    gpu: int
    uuid: str
    peak_bytes: int | None
    device_peak_bytes: int | None


class ProcessPeak(NamedTuple):
    pid: int
    name: str
    peak_gpu_bytes: int | None
    peak_host_bytes: int | None


class Peaks(NamedTuple):
    """The two totals are peaks of sums. `note` says why a figure is missing or may be short."""

    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
    gpus: tuple[GpuPeak, ...] = ()
    processes: tuple[ProcessPeak, ...] = ()
    note: str | None = None
    host_measure: TreeMeasure | None = None


class GpuUsage(NamedTuple):
    gpu: int
    uuid: str
    memory_bytes: int | None
    utilization: float | None


class ProcessUsage(NamedTuple):
    """Memory is summed and utilization (0 to 1) averaged over `gpus`, the GPUs that the process is on."""

    pid: int
    gpu_memory_bytes: int | None = None
    gpu_utilization: float | None = None
    gpus: tuple[GpuUsage, ...] = ()
    note: str | None = None
