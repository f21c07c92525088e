"""`MemoryMonitor`: the peak memory of a stretch of code, or of another process."""

import os

from gpumemd.sampling.children.process import START_SECONDS
from gpumemd.units import GIB, KIB, MIB
from gpumemd.watching.asker import Asker
from gpumemd.watching.messages import AskPeaks, Peaks, TreeMeasure, Watch

_ANSWER_SECONDS = 2.0
_UNITS = {"b": 1, "kib": KIB, "mib": MIB, "gib": GIB}


class MemoryMonitor:
    """Samples from another process, so a held GIL hides nothing. What cannot be known is None.

    It watches `pid` (by default this process), with its descendants if `children`, every `interval`
    seconds. `host` is the measure of host memory; None switches it off.
    """

    def __init__(
        self,
        pid: int | None = None,
        *,
        children: bool = False,
        interval: float = 0.005,
        host: TreeMeasure | None = "estimate",
    ) -> None:
        if not 0 < interval <= 3600:
            raise ValueError(f"interval must be more than 0 and at most 3600 seconds, not {interval!r}")
        if host and host not in ("estimate", "rss", "pss", "uss"):
            raise ValueError(f"host must be 'estimate', 'rss', 'pss', 'uss' or None, not {host!r}")
        self._pid, self._children, self._interval, self._host = pid, children, interval, host or None
        self._asker: Asker | None = None
        self._peaks = Peaks(note="the monitor has not been started")

    def __enter__(self) -> "MemoryMonitor":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> "MemoryMonitor":
        """Forget earlier peaks and begin. It is sampling when this returns."""
        if self._asker:
            raise RuntimeError("this monitor is running already; to nest, make a second one")
        pid = os.getpid() if self._pid is None else self._pid
        if not os.path.isdir(f"/proc/{pid:d}"):
            raise ProcessLookupError(f"there is no process with PID {pid}")
        asker, self._peaks = Asker(), Peaks()
        self._keep(asker.ask(Watch(pid, True, self._children, self._interval, self._host), START_SECONDS))
        self._asker = asker
        return self

    def stop(self) -> None:
        """Take a last sample and end the sampling process. The peaks stay readable."""
        if asker := self._asker:
            self._ask(asker, last=True)
            self._asker = None
            asker.stop()

    @property
    def peaks(self) -> Peaks:
        """All figures so far: the totals, and those for each GPU and each process."""
        if asker := self._asker:
            self._ask(asker, last=False)
        return self._peaks

    def _ask(self, asker: Asker, last: bool) -> None:
        if asker.is_usable:
            answer = asker.ask(AskPeaks(last), _ANSWER_SECONDS)
            if self._asker is asker:  # Else another thread or a signal handler has stopped it meanwhile.
                self._keep(answer)

    def _keep(self, peaks: Peaks | None) -> None:
        self._peaks = peaks or self._peaks._replace(
            peak_gpu_bytes=self._peaks.peak_gpu_bytes or None,
            note="NVML hung or crashed, so the peaks are those until it last answered",
        )

    @property
    def peak_gpu_bytes(self) -> int | None:
        """The peak of the sum over all GPUs."""
        return self.peaks.peak_gpu_bytes

    @property
    def peak_host_bytes(self) -> int | None:
        return self.peaks.peak_host_bytes

    def peak_gpu(self, unit: str = "B", gpu: int | str | None = None) -> float | None:
        """In B, KiB, MiB or GiB: over all GPUs, or on the one with this nvidia-smi index or UUID."""
        if gpu is None:
            return _in_unit(self.peak_gpu_bytes, unit)
        return _in_unit(
            next((each.peak_bytes for each in self.peaks.gpus if gpu in (each.gpu, each.uuid)), None), unit
        )

    def peak_device(self, unit: str = "B", gpu: int | str = 0) -> float | None:
        """The peak of a whole GPU, other programs included."""
        return _in_unit(
            next((each.device_peak_bytes for each in self.peaks.gpus if gpu in (each.gpu, each.uuid)), None),
            unit,
        )

    def peak_host(self, unit: str = "B") -> float | None:
        return _in_unit(self.peak_host_bytes, unit)


def _in_unit(size: int | None, unit: str) -> float | None:
    if unit.lower() not in _UNITS:
        raise ValueError(f"unit must be B, KiB, MiB or GiB, not {unit!r}")
    return None if size is None else size / _UNITS[unit.lower()]
