"""One GPU's handle, and what it tells of memory and processes."""

import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import pynvml

from gpumemd.sampling.nvml import Driver, if_offered, optional
from gpumemd.sampling.readings import GpuOpened, Memory, MigReading, Sizes, highest


class Device:
    """Raises `GpuError` from any method when the GPU itself has failed."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.api = api = driver.api
        self.index = index
        self._process_utilization = driver.process_utilization
        self.handle = api.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = api.nvmlDeviceGetUUID(self.handle)
        self._instances: list[tuple[str, Any, bool]] = []
        self._mig_enabled = False
        self._listed_lately: set[int] = set()
        self.find_mig_instances()

        # Drivers before 510 have neither the v2 memory struct nor the v3 process lists.
        has_v2 = if_offered(api.nvmlDeviceGetMemoryInfo, self.handle, pynvml.nvmlMemory_v2) is not None
        self._memory_version = pynvml.nvmlMemory_v2 if has_v2 or self._mig_enabled else None
        self._lists = [self._list_call(kind) for kind in ("Compute", "Graphics", "MPSCompute")]
        self.unified = not self._mig_enabled and self.memory() is None

    def _list_call(self, kind: str) -> Any:
        newest = getattr(self.api, f"nvmlDeviceGet{kind}RunningProcesses_v3")
        try:
            newest(self.handle)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                return getattr(self.api, f"nvmlDeviceGet{kind}RunningProcesses_v2", newest)
        return newest

    def identity(self) -> GpuOpened:
        pci = optional(self.api.nvmlDeviceGetPciInfo, self.handle)
        name = optional(self.api.nvmlDeviceGetName, self.handle)
        return GpuOpened(self.index, self.uuid, name, pci and pci.busId)

    def memory(self) -> Memory | None:
        return _memory(if_offered(self.api.nvmlDeviceGetMemoryInfo, self.handle, self._memory_version))

    def used(self) -> int | None:
        """The watcher's one cheap read."""
        info = if_offered(self.api.nvmlDeviceGetMemoryInfo, self.handle, self._memory_version)
        return None if info is None else info.used

    def processes(self) -> Sizes | None:
        """Each process once, whichever lists it is in. Under MIG only the instances may be asked."""
        if not self._instances:
            return self._processes_of(self.handle)
        sizes: Sizes = {}
        for _, handle, _ in self._instances:
            sizes.update(self._processes_of(handle) or {})
        return sizes

    def _processes_of(self, handle: Any) -> Sizes | None:
        compute, *others = (optional(call, handle) for call in self._lists)
        if compute is None:
            return None
        sizes: Sizes = {process.pid: process.usedGpuMemory for process in compute}
        for listed in others:
            for process in listed or ():
                sizes[process.pid] = highest(sizes.get(process.pid), process.usedGpuMemory)
        return sizes

    def utilization(self, pids: Collection[int], seconds: float) -> dict[int, float]:
        """The share of the last `seconds` for which each process ran kernels, where that is known."""
        listed_lately, self._listed_lately = self._listed_lately, set(pids)
        if not pids:
            return {}
        samples = optional(self._utilization_samples, int((time.time() - seconds) * 1e6))
        if samples is None:
            return {}
        percents = defaultdict(list)
        for sample in samples:
            if sample.pid and sample.smUtil <= 100:
                percents[sample.pid].append(sample.smUtil)
        busy = {pid: sum(values) / len(values) / 100 for pid, values in percents.items()}
        # No sample means idle, unless work is booked to PIDs that are not listed: some drivers number
        # the samples in the host's namespace and the list in the container's.
        if any(ratio and pid not in pids and pid not in listed_lately for pid, ratio in busy.items()):
            return {pid: busy[pid] for pid in pids if pid in busy}
        return {pid: busy.get(pid, 0.0) for pid in pids}

    def _utilization_samples(self, since_microseconds: int) -> Any:
        try:
            return self._process_utilization(self.handle, since_microseconds)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise
            return []

    def lifetime_peaks(self, pids: Collection[int]) -> dict[int, int]:
        """The driver's own high-water marks, which it keeps only in accounting mode."""
        if not pids or not optional(self.api.nvmlDeviceGetAccountingMode, self.handle):
            return {}
        stats = {pid: optional(self.api.nvmlDeviceGetAccountingStats, self.handle, pid) for pid in pids}
        return {pid: each.maxMemoryUsage for pid, each in stats.items() if each and each.maxMemoryUsage}

    def enable_accounting(self) -> str | None:
        """Switch accounting mode on. Returns what stood in the way, if anything did."""
        try:
            if not self.api.nvmlDeviceGetAccountingMode(self.handle):
                self.api.nvmlDeviceSetAccountingMode(self.handle, pynvml.NVML_FEATURE_ENABLED)
        except pynvml.NVMLError as error:
            return "that needs root" if error.value == pynvml.NVML_ERROR_NO_PERMISSION else str(error)
        return None

    def find_mig_instances(self) -> None:
        api = self.api
        mode = optional(api.nvmlDeviceGetMigMode, self.handle)
        self._mig_enabled = bool(mode and mode[0])
        self._instances = []
        slots = optional(api.nvmlDeviceGetMaxMigDeviceCount, self.handle) if self._mig_enabled else 0
        partitions = set()
        for slot in range(slots or 0):
            handle = optional(api.nvmlDeviceGetMigDeviceHandleByIndex, self.handle, slot)
            if handle is None or (uuid := optional(api.nvmlDeviceGetUUID, handle)) is None:
                continue
            # Compute instances of one GPU instance share its memory, which is counted with the first.
            partition = optional(api.nvmlDeviceGetGpuInstanceId, handle)
            self._instances.append((uuid, handle, partition is None or partition not in partitions))
            partitions.add(partition)

    def mig(self) -> list[MigReading]:
        read = self.api.nvmlDeviceGetMemoryInfo
        return [
            MigReading(
                uuid,
                _memory(optional(read, handle, self._memory_version) or optional(read, handle))
                if owns_memory
                else None,
                list(self._processes_of(handle) or ()),
            )
            for uuid, handle, owns_memory in self._instances
        ]


def _memory(info: Any) -> Memory | None:
    if info is None:
        return None
    return Memory(info.total, info.used, info.free, getattr(info, "reserved", None))
