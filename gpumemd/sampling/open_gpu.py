"""One GPU as a sampler holds it: its readers, and when each of them is due."""

import time
from collections.abc import Callable

from gpumemd.sampling.nvml.calls import Probe
from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.list_budget import ListBudget
from gpumemd.sampling.nvml.sensors import SensorReader, show_no_work
from gpumemd.sampling.nvml.watcher import Watcher
from gpumemd.sampling.readings import Assignment, GpuReading, Level, Sizes
from gpumemd.units import MIB

_SLOW_SECONDS = 5.0
_COSTLY_SECONDS = 20.0
_LESS_THAN_A_CONTEXT = 32 * MIB
_EMPTY_SECONDS = 5.0


class OpenGpu:
    """`phase` (0 to 1) staggers the costly reads of different GPUs. It `is_resting` when long empty."""

    def __init__(self, device: Device, phase: float, assignment: Assignment) -> None:
        self.device, self._assignment = device, assignment
        self.watcher = Watcher(device, ListBudget() if assignment.frugal else None)
        self.sensors = SensorReader(device) if assignment.sensors else None
        self.is_resting = False
        self._listed: Sizes = {}
        self._changed_at = time.monotonic()
        self._phase = phase
        self._last_turns: dict[float, int] = {}

    def note_change(self, change: Level) -> bool:
        """Returns whether a process has arrived."""
        self.is_resting, self._changed_at = False, change.time
        earlier, self._listed = self._listed, change.processes or {}
        return self._listed is not earlier and not self._listed.keys() <= earlier.keys()

    def probe(self) -> tuple[int, Probe]:
        """With the GPU's index."""
        return self.device.index, self.device.memory_call.probe(self.watcher.settled_used)

    def read_costly(self) -> bool:
        """Returns whether that was due."""
        if self.sensors and self._is_due(_COSTLY_SECONDS):
            self.sensors.refresh_costly()
            return True
        return False

    def read(self, on_change: "Callable[[OpenGpu, Level], None]") -> GpuReading:
        device, assignment = self.device, self._assignment
        if self._is_due(_SLOW_SECONDS):
            device.find_mig_instances()
            if self.sensors:
                self.sensors.refresh_slow_changing()
        memory = device.memory()
        if change := self.watcher.look_closely(memory.used if memory else None):
            on_change(self, change)
        level = self.watcher.level
        if assignment.frugal and assignment.watch_interval:
            is_empty = level.processes == {} and level.used is not None and level.used < _LESS_THAN_A_CONTEXT
            self.is_resting = is_empty and time.monotonic() - self._changed_at > _EMPTY_SECONDS
        pids, seconds = level.processes or {}, max(assignment.interval, 1.0)
        sensors = self.sensors.read() if self.sensors else {}
        return GpuReading(
            level,
            memory,
            device.unified,
            sensors,
            device.utilization(pids, seconds, show_no_work(sensors)) if assignment.utilization else {},
            device.lifetime_peaks(pids),
            device.mig(),
            device.is_numa_node,
        )

    def _is_due(self, period: float) -> bool:
        turn = int(time.monotonic() / period + self._phase)
        due, self._last_turns[period] = self._last_turns.get(period) != turn, turn
        return due
