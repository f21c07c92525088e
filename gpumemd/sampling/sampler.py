"""The daemon's child: watches memory at each tick, and spreads the full sample between the ticks."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from gpumemd.sampling.children.heartbeat import Pulse
from gpumemd.sampling.children.process import Channel, work_for_parent
from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.driver import Driver, DriverError, GpuError
from gpumemd.sampling.nvml.sensors import SensorReader
from gpumemd.sampling.nvml.watcher import Watcher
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
    Xid,
)

T = TypeVar("T")

SLOW_SECONDS = 5.0
COSTLY_SECONDS = 20.0
_HEADROOM_SECONDS = 0.012  # No read is started when the next tick is closer than this.


class _Gpu:
    """One GPU with its readers. `phase` (0 to 1) staggers the costly reads of different GPUs."""

    def __init__(self, device: Device, phase: float) -> None:
        self.device = device
        self.watcher = Watcher(device)
        self.sensors = SensorReader(device)
        self.known_pids: frozenset[int] = frozenset()
        self._phase = phase
        self._last_turns: dict[float, int] = {}

    def is_due(self, period: float) -> bool:
        turn = int(time.monotonic() / period + self._phase)
        due, self._last_turns[period] = self._last_turns.get(period) != turn, turn
        return due


class Sampler:
    def __init__(self, driver: Driver, assignment: Assignment, channel: Channel, pulse: Pulse) -> None:
        self._driver, self._assignment, self._channel, self._pulse = driver, assignment, channel, pulse
        self._gpus: list[_Gpu] = []
        self._changes: list[Level] = []
        self._last_look = 0.0
        self._longest_gap = 0.0

    def run(self) -> None:
        """Sample until told to stop, or until a fresh NVML could see more than this one does."""
        self._send(DriverStarted(self._driver.version))
        for index in filter(self._assignment.covers, range(self._driver.gpu_count)):
            self._open(index)

        interval, watch_interval = self._assignment.interval, self._assignment.watch_interval
        next_sample = self._last_look = time.monotonic()
        next_tick = next_sample if watch_interval else math.inf
        steps: Iterator[bool] | None = None
        while True:
            now = time.monotonic()
            if now >= next_tick:
                self._tick(now)
                next_tick = max(next_tick + watch_interval, now + watch_interval / 2)
            if steps is None and now >= next_sample:
                steps = self._sample()
                next_sample = max(next_sample + interval, now + interval / 2)
            while steps is not None:
                if not next(steps, False):
                    steps = None
                    if not self._gpus or self._driver.has_changed():
                        return
                elif next_tick - time.monotonic() < _HEADROOM_SECONDS:
                    break
            pause = (next_tick if steps else min(next_tick, next_sample)) - time.monotonic()
            self._pulse.promise(pause + self._assignment.patience)
            if self._channel.wait(pause):
                return

    def _open(self, index: int) -> None:
        self._pulse.promise(self._assignment.patience)
        self._pulse.enter(index)
        try:
            device = Device(self._driver, index)
            identity = device.identity()
            gpu = _Gpu(device, phase=index / self._driver.gpu_count)
            obstacle = device.enable_accounting() if self._assignment.enable_accounting else None
        except GpuError as error:
            self._send(GpuFailed(index, str(error)))
            return
        self._gpus.append(gpu)
        self._send(identity)
        if obstacle:
            self._send(Notice(f"cannot switch on accounting mode for GPU {index}: {obstacle}"))

    def _tick(self, now: float) -> None:
        self._mark_look(now)
        for gpu in self._gpus:
            self._pulse.enter(gpu.device.index)
            try:
                if change := gpu.watcher.look():
                    self._note(gpu, change)
            except GpuError as error:
                self._drop(gpu, error)

    def _mark_look(self, now: float) -> None:
        self._longest_gap = max(self._longest_gap, now - self._last_look)
        self._last_look = now

    def _note(self, gpu: _Gpu, change: Level) -> None:
        self._changes.append(change)
        earlier, gpu.known_pids = gpu.known_pids, frozenset(change.processes or ())
        if not gpu.known_pids <= earlier:  # The daemon must read a newcomer's name while it lives.
            self._flush()
            self._pulse.enter(gpu.device.index)

    def _sample(self) -> Iterator[bool]:
        """One full sample, which yields wherever the watcher may cut in."""
        for gpu in self._gpus:
            if gpu.is_due(COSTLY_SECONDS):
                self._attempt(gpu, lambda gpu: gpu.sensors.refresh_costly())
                yield True
        self._mark_look(time.monotonic())
        readings = []
        for gpu in self._gpus:
            readings.append((gpu, self._attempt(gpu, self._read)))
            yield True
        self._flush()
        live = [reading for gpu, reading in readings if reading and gpu in self._gpus]
        self._send(Sample(live, self._last_look, self._longest_gap))
        self._longest_gap = 0.0

    def _read(self, gpu: _Gpu) -> GpuReading:
        device = gpu.device
        if gpu.is_due(SLOW_SECONDS):
            device.find_mig_instances()
            gpu.sensors.refresh_slow_changing()
        memory = device.memory()
        if change := gpu.watcher.look_closely(memory.used if memory else None):
            self._note(gpu, change)
        level = gpu.watcher.level
        pids = level.processes or {}
        reading = GpuReading(
            level,
            memory,
            device.unified,
            gpu.sensors.read(),
            device.utilization(pids, max(self._assignment.interval, 1.0)),
            device.lifetime_peaks(pids),
            device.mig(),
        )
        self._send_xids(gpu)
        return reading

    def _attempt(self, gpu: _Gpu, read: Callable[[_Gpu], T]) -> T | None:
        if gpu not in self._gpus:
            return None
        self._pulse.promise(self._assignment.patience)
        self._pulse.enter(gpu.device.index)
        try:
            return read(gpu)
        except GpuError as error:
            self._drop(gpu, error)
            return None

    def _drop(self, gpu: _Gpu, error: Exception) -> None:
        self._gpus = [other for other in self._gpus if other is not gpu]
        self._send_xids(gpu)  # Its last words often name the cause.
        self._flush()
        self._send(GpuFailed(gpu.device.index, str(error)))

    def _send_xids(self, gpu: _Gpu) -> None:
        for code in gpu.sensors.new_xids():
            self._flush()
            self._send(Xid(gpu.device.uuid, code))

    def _flush(self) -> None:
        if self._changes:
            self._send(Levels(self._changes))
            self._changes = []

    def _send(self, message: Message) -> None:
        self._pulse.promise(self._assignment.patience)
        self._channel.send(message)


def main(channel: Channel) -> None:
    assignment, pulse_descriptor = channel.receive()
    try:
        with contextlib.closing(Driver()) as driver:
            Sampler(driver, assignment, channel, Pulse(pulse_descriptor)).run()
    except DriverError as error:
        channel.send(error.failure)


if __name__ == "__main__":
    work_for_parent(main)
