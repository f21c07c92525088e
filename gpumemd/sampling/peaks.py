"""What the library and its samplers tell each other. It loads no NVML, so a job may import it."""

from typing import Literal, NamedTuple

HostMeasure = Literal["rss", "pss", "uss"]


class Watch(NamedTuple):
    """Whose peaks to track: the process itself, its descendants, or both."""

    pid: int
    itself: bool
    descendants: bool
    interval: float
    host: HostMeasure | None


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
    """The two totals are peaks of sums. `note` says why a GPU figure is missing."""

    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
    gpus: tuple[GpuPeak, ...] = ()
    processes: tuple[ProcessPeak, ...] = ()
    note: str | None = None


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
