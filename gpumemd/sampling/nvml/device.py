"""One GPU's handle, and what it tells of memory and processes."""

import re
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import pynvml

from gpumemd.sampling.nvml.bindings import Bindings, defined
from gpumemd.sampling.nvml.calls import (
    MemoryCall,
    at_most,
    may_have_wide_entries,
    process_sizes,
    process_utilization,
)
from gpumemd.sampling.nvml.driver import Driver, has_function, if_offered, optional
from gpumemd.sampling.readings import GpuOpened, Memory, MigReading, Sizes, highest, total

_PROCESS_LISTS = ("Compute", "Graphics", "MPSCompute")


class _MigHandle(NamedTuple):
    """Compute instances of one GPU instance share its memory, which is counted with the first."""

    uuid: str
    handle: Any
    memory: MemoryCall | None
    profile: str | None


class Device:
    """Raises `GpuError` from any method when the GPU itself has failed."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.api = api = Bindings(driver.api)
        self.index = index
        self.handle = api.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = api.nvmlDeviceGetUUID(self.handle)
        version = 3 if has_function(api, "nvmlDeviceGetComputeRunningProcesses_v3") else 2
        self._lists = [f"nvmlDeviceGet{kind}RunningProcesses_v{version}" for kind in _PROCESS_LISTS]
        self._lists_in_use = set(self._lists)
        self._may_be_wide = may_have_wide_entries(optional(api.nvmlSystemGetDriverVersion))
        self._listed_lately: set[int] = set()
        self._all_were_idle = False
        self.memory_call = self._open_memory(self.handle)
        self._mig_enabled = False
        self._instances: list[_MigHandle] = []
        self.find_mig_instances()
        self.unified = not self._mig_enabled and self.memory() is None
        # On GH200 and GB200 the kernel manages the GPU's memory, so "used" includes its page cache.
        numa_node = optional(api.nvmlDeviceGetNumaNodeId, self.handle)
        self.is_numa_node: bool = numa_node is not None and numa_node >= 0

    def _open_memory(self, handle: Any) -> MemoryCall:
        if has_function(self.api, "nvmlDeviceGetMemoryInfo_v2"):
            newer = MemoryCall(self.api, handle, v2=True)
            if optional(newer.read):
                return newer
        return MemoryCall(self.api, handle, v2=False)

    def identity(self) -> GpuOpened:
        pci = optional(self.api.nvmlDeviceGetPciInfo, self.handle)
        name = optional(self.api.nvmlDeviceGetName, self.handle)
        return GpuOpened(self.index, self.uuid, name, pci and pci.busId)

    def memory(self) -> Memory | None:
        return if_offered(self.memory_call.read)

    def used(self) -> int | None:
        """The watcher's one cheap read."""
        memory = if_offered(self.memory_call.read)
        return memory.used if memory else None

    def processes(self, everywhere: bool = True) -> Sizes | None:
        """Each process once, whichever lists it is in. An empty list costs as much as a full one, so
        without `everywhere` those that were empty are not asked. Under MIG only the instances may be."""
        if not self._instances:
            return self._processes_of(self.handle, everywhere)
        by_pid: dict[int, list[int | None]] = defaultdict(list)
        for instance in self._instances:
            for pid, size in (self._processes_of(instance.handle) or {}).items():
                if instance.memory or pid not in by_pid:
                    by_pid[pid].append(size)
        return {pid: total(sizes) for pid, sizes in by_pid.items()}

    def _processes_of(self, handle: Any, everywhere: bool = True) -> Sizes | None:
        compute, *others = self._lists
        sizes = self._list(compute, handle)
        if sizes is None:
            return None
        for function in others:
            if everywhere or function in self._lists_in_use:
                listed = self._list(function, handle) or {}
                (self._lists_in_use.add if listed else self._lists_in_use.discard)(function)
                sizes.update({pid: highest(sizes.get(pid), size) for pid, size in listed.items()})
        return sizes

    def _list(self, function: str, handle: Any) -> Sizes | None:
        return optional(
            process_sizes, self.api, function, handle, self.memory_call.most_bytes, self._may_be_wide
        )

    def utilization(self, pids: Collection[int], seconds: float, was_idle: bool = False) -> dict[int, float]:
        """The share of the last `seconds` for which each process ran kernels, where that is known.

        If nobody had at the last call, and the whole GPU `was_idle` since, the costly read is left out.
        """
        listed_lately, self._listed_lately = self._listed_lately, set(pids)
        if not pids or (was_idle and self._all_were_idle):
            self._all_were_idle &= was_idle
            return dict.fromkeys(pids, 0.0)
        samples = optional(process_utilization, self.api, self.handle, int((time.time() - seconds) * 1e6))
        self._all_were_idle = samples is not None and all(percent == 0 for _, percent in samples)
        if samples is None:
            return {}
        percents = defaultdict(list)
        for pid, percent in samples:
            if percent is not None:
                percents[pid].append(percent)
        busy = {pid: sum(percents[pid]) / len(percents[pid]) / 100 for pid in pids if pid in percents}
        # No sample means idle, unless work is booked to PIDs that are not listed: some drivers number
        # the samples in the host's namespace and the list in the container's.
        if any(percent != 0 and pid not in pids and pid not in listed_lately for pid, percent in samples):
            return busy
        sampled = {pid for pid, _ in samples}
        return {pid: 0.0 for pid in pids if pid not in sampled} | busy

    def lifetime_peaks(self, pids: Collection[int]) -> dict[int, int]:
        """The driver's own high-water marks, which it keeps only in accounting mode."""
        if not pids or not optional(self.api.nvmlDeviceGetAccountingMode, self.handle):
            return {}
        stats = {pid: optional(self.api.nvmlDeviceGetAccountingStats, self.handle, pid) for pid in pids}
        most = self.memory_call.most_bytes
        return {
            pid: peak for pid, each in stats.items() if each and (peak := at_most(each.maxMemoryUsage, most))
        }

    def enable_accounting(self) -> str | None:
        """Switch accounting mode on. Returns what stood in the way, if anything did."""
        try:
            if not self.api.nvmlDeviceGetAccountingMode(self.handle):
                self.api.nvmlDeviceSetAccountingMode(self.handle, defined("NVML_FEATURE_ENABLED"))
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
            partition = optional(api.nvmlDeviceGetGpuInstanceId, handle)
            is_first = partition is None or partition not in partitions
            memory = self._open_memory(handle) if is_first else None
            # An instance's name is its GPU's and its profile's: "NVIDIA H100 80GB HBM3 MIG 1g.10gb".
            profile = re.search(r"\bMIG (\S+)", optional(api.nvmlDeviceGetName, handle) or "")
            self._instances.append(_MigHandle(uuid, handle, memory, profile[1] if profile else None))
            partitions.add(partition)

    def mig(self) -> list[MigReading]:
        return [
            MigReading(
                uuid,
                optional(memory.read) if memory else None,
                list(self._processes_of(handle) or ()),
                profile,
            )
            for uuid, handle, memory, profile in self._instances
        ]
