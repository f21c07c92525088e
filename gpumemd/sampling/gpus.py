"""All the GPUs, for the library's samplers, which do without one that fails."""

from collections.abc import Callable
from typing import TypeVar

from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.driver import Driver, DriverError, GpuError
from gpumemd.sampling.nvml.watcher import Watcher

T = TypeVar("T")


class Gpus:
    """`note` says why processes' GPU figures cannot be known, if they cannot."""

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.note: str | None = None
        self.pids_match = False
        self._driver: Driver | None = None
        try:
            self._driver = driver = Driver()
        except DriverError as error:
            self.note = f"NVML is down: {error}"
            return
        for index in range(driver.gpu_count):
            try:
                self.watchers.append(Watcher(Device(driver, index)))
            except GpuError as error:
                self.note = f"GPU {index} failed: {error}"
        self.pids_match = not ProcFs().driver_uses_other_pids(driver.version)
        if not driver.gpu_count:
            self.note = "NVML lists no GPU"
        elif not self.pids_match:
            self.note = "this driver lists the host's PIDs, and this process has a PID namespace of its own"

    def each(self, read: Callable[[Watcher], T | None]) -> list[T]:
        """What `read` gives for each GPU, where it gives anything."""
        results = []
        for watcher in self.watchers:
            try:
                if result := read(watcher):
                    results.append(result)
            except GpuError as error:
                self.watchers = [other for other in self.watchers if other is not watcher]
                self.note = f"GPU {watcher.device.index} failed: {error}"
        return results

    def close(self) -> None:
        if self._driver:
            self._driver.close()
