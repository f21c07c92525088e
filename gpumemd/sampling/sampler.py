"""Watches the GPUs' memory at each tick, and spreads the full sample between the ticks."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.driver import Driver, GpuError, is_forbidden
from gpumemd.sampling.nvml.sensors import SensorReader
from gpumemd.sampling.nvml.watcher import ListBudget, Watcher
from gpumemd.sampling.readings import (
    Assignment,
    DriverStarted,
    GpuFailed,
    GpuReading,
    Level,
    Levels,
    Message,
    Notice,
    Sample,
    SamplerError,
    Xid,
)
from gpumemd.units import MIB

T = TypeVar("T")

SLOW_SECONDS = 5.0
COSTLY_SECONDS = 20.0
_HEADROOM_SECONDS = 0.012  # No read is started when the next tick is closer than this.

# Nobody can allocate on an empty GPU without making a context first, which shows for longer than these ticks.
_TICKS_OF_REST = 5
_LESS_THAN_A_CONTEXT = 32 * MIB
_EMPTY_SECONDS = 5.0


class _OpenGpu:
    """One GPU with its readers. `phase` (0 to 1) staggers the costly reads of different GPUs."""

    def __init__(self, device: Device, phase: float, assignment: Assignment) -> None:
        self.device = device
        self.watcher = Watcher(device, ListBudget() if assignment.frugal else None)
        self.sensors = SensorReader(device) if assignment.sensors else None
        self._known_pids: frozenset[int] = frozenset()
        self.is_resting = False
        self._changed_at = time.monotonic()
        self._phase = phase
        self._last_turns: dict[float, int] = {}

    def note_change(self, change: Level) -> bool:
        """Returns whether a process has arrived."""
        self.is_resting, self._changed_at = False, change.time
        earlier, self._known_pids = self._known_pids, frozenset(change.processes or ())
        return not self._known_pids <= earlier

    def rest_if_long_empty(self) -> None:
        level = self.watcher.level
        is_empty = level.processes == {} and level.used is not None and level.used < _LESS_THAN_A_CONTEXT
        self.is_resting = is_empty and time.monotonic() - self._changed_at > _EMPTY_SECONDS

    def is_due(self, period: float) -> bool:
        turn = int(time.monotonic() / period + self._phase)
        due, self._last_turns[period] = self._last_turns.get(period) != turn, turn
        return due


class Sampler:
    """`is_spent` becomes true when a fresh NVML could see more than this one does."""

    def __init__(
        self, driver: Driver, assignment: Assignment, deliver: Callable[[Message], None], heartbeat: Heartbeat
    ) -> None:
        self._driver, self._assignment, self._deliver, self._heartbeat = (
            driver,
            assignment,
            deliver,
            heartbeat,
        )
        self.is_spent = False
        self._gpus: list[_OpenGpu] = []
        self._changes: list[Level] = []
        self._errors: set[str] = set()
        self._has_newcomers = False
        self._steps: Iterator[bool] | None = None
        self._send(DriverStarted(driver.version))
        for index in filter(assignment.covers, range(driver.gpu_count)):
            self._open(index)
        self._next_sample = self._last_look = time.monotonic()
        self._next_tick = self._next_sample if assignment.watch_interval else math.inf
        self._longest_gap = self._end_of_rest = 0.0
        self._all_rest = False

    def work(self) -> float:
        """Do what is due. Returns the seconds until more is."""
        interval, watch_interval, now = (
            self._assignment.interval,
            self._assignment.watch_interval,
            time.monotonic(),
        )
        if now >= self._next_tick:
            self._tick(now, everywhere=now >= self._end_of_rest)
            self._next_tick = max(self._next_tick + watch_interval, now + watch_interval / 2)
            if self._all_rest:
                self._next_tick = self._end_of_rest
        if self._steps is None and now >= self._next_sample:
            self._steps = self._sample()
            self._next_sample = max(self._next_sample + interval, now + interval / 2)
        while self._steps is not None:
            if not next(self._steps, False):
                self._steps, self.is_spent = None, not self._gpus or self._driver.has_changed()
            elif self._next_tick - time.monotonic() < _HEADROOM_SECONDS:
                break
        pause = (
            self._next_tick if self._steps else min(self._next_tick, self._next_sample)
        ) - time.monotonic()
        self._heartbeat.promise(pause + self._assignment.patience)
        return pause

    def look_now(self) -> None:
        self._tick(time.monotonic())
        self._flush()

    def sample_now(self) -> None:
        for _ in self._sample():
            pass
        self._steps, self._next_sample = None, self._last_look + self._assignment.interval
        self._next_tick = self._last_look + (self._assignment.watch_interval or math.inf)

    def _open(self, index: int) -> None:
        self._heartbeat.promise(self._assignment.patience)
        self._heartbeat.enter(index)
        try:
            device = Device(self._driver, index)
            identity = device.identity()
            gpu = _OpenGpu(device, index / self._driver.gpu_count, self._assignment)
            obstacle = device.enable_accounting() if self._assignment.enable_accounting else None
        except GpuError as error:
            forbidden = Notice(f"GPU {index} is left out, as this process may not open it")
            self._send(forbidden if is_forbidden(error) else GpuFailed(index, str(error)))
            return
        self._gpus.append(gpu)
        self._send(identity)
        if obstacle:
            self._send(Notice(f"cannot switch on accounting mode for GPU {index}: {obstacle}"))

    def _tick(self, now: float, everywhere: bool = True) -> None:
        if not self._all_rest:
            self._longest_gap = max(self._longest_gap, now - self._last_look)
        self._last_look, self._all_rest = now, True
        if everywhere:
            self._end_of_rest = now + _TICKS_OF_REST * self._assignment.watch_interval
        falls: list[Level] = []
        rises: list[Level] = []
        for gpu in self._gpus:
            if gpu.is_resting and not everywhere:
                continue
            self._heartbeat.enter(gpu.device.index)
            earlier = gpu.watcher.level
            try:
                if change := gpu.watcher.look():
                    (falls if (change.used or 0) < (earlier.used or 0) else rises).append(change)
                    self._has_newcomers |= gpu.note_change(change)
            except Exception as error:
                self._handle(gpu, error)
            self._all_rest &= gpu.is_resting
        # Falls first, or memory that moved from one GPU to another would be counted on both.
        self._changes += falls + rises
        if self._has_newcomers:  # The parent must read a newcomer's name while it lives.
            self._flush()

    def _sample(self) -> Iterator[bool]:
        """One full sample, which yields wherever the watcher may cut in."""
        for gpu in self._gpus:
            if gpu.sensors and gpu.is_due(COSTLY_SECONDS):
                self._attempt(gpu, lambda gpu: gpu.sensors.refresh_costly() if gpu.sensors else None)
                yield True
        was_resting = self._all_rest
        self._tick(time.monotonic())
        readings = []
        for gpu in self._gpus:
            readings.append((gpu, self._attempt(gpu, self._read)))
            yield True
        if was_resting and not all(gpu.is_resting for gpu in self._gpus):
            self._next_tick = time.monotonic()
        self._flush()
        live = [reading for gpu, reading in readings if reading and gpu in self._gpus]
        self._send(Sample(live, self._last_look, self._longest_gap))
        self._longest_gap = 0.0
        self._errors.clear()

    def _read(self, gpu: _OpenGpu) -> GpuReading:
        device, assignment = gpu.device, self._assignment
        if gpu.is_due(SLOW_SECONDS):
            device.find_mig_instances()
            if gpu.sensors:
                gpu.sensors.refresh_slow_changing()
        memory = device.memory()
        if change := gpu.watcher.look_closely(memory.used if memory else None):
            self._changes.append(change)
            self._has_newcomers |= gpu.note_change(change)
        if assignment.frugal and assignment.watch_interval:
            gpu.rest_if_long_empty()
        level = gpu.watcher.level
        pids = level.processes or {}
        reading = GpuReading(
            level,
            memory,
            device.unified,
            gpu.sensors.read() if gpu.sensors else {},
            device.utilization(pids, max(assignment.interval, 1.0)) if assignment.utilization else {},
            device.lifetime_peaks(pids),
            device.mig(),
            device.is_numa_node,
        )
        self._send_xids(gpu)
        return reading

    def _attempt(self, gpu: _OpenGpu, read: Callable[[_OpenGpu], T]) -> T | None:
        if gpu not in self._gpus:
            return None
        self._heartbeat.promise(self._assignment.patience)
        self._heartbeat.enter(gpu.device.index)
        try:
            return read(gpu)
        except Exception as error:
            self._handle(gpu, error)
            return None

    def _handle(self, gpu: _OpenGpu, error: Exception) -> None:
        if isinstance(error, GpuError):
            self._gpus = [other for other in self._gpus if other is not gpu]
            self._send_xids(gpu)  # They often name the cause.
            self._flush()
            self._send(GpuFailed(gpu.device.index, str(error)))
        elif repr(error) not in self._errors:
            self._errors.add(repr(error))
            self._send(SamplerError("".join(traceback.format_exception(error))))

    def _send_xids(self, gpu: _OpenGpu) -> None:
        for code in gpu.sensors.new_xids() if gpu.sensors else ():
            self._flush()
            self._send(Xid(gpu.device.uuid, code))

    def _flush(self) -> None:
        changes, self._changes, self._has_newcomers = self._changes, [], False
        if changes:
            self._send(Levels(changes))

    def _send(self, message: Message) -> None:
        self._heartbeat.promise(self._assignment.patience)
        self._deliver(message)
