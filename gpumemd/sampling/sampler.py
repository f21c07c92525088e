"""Watches the GPUs' memory at each tick, and spreads the full sample between the ticks."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from gpumemd.sampling.children.heartbeat import DEADLINE_CELL, GPU_CELL, NO_GPU, Heartbeat
from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.driver import Driver, GpuError, is_forbidden
from gpumemd.sampling.open_gpu import OpenGpu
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

T = TypeVar("T")

Listen = Callable[[float], object]
"""Sleeps for so many seconds, unless it hears something first. Then it returns a true value."""

_HEADROOM_SECONDS = 0.012  # No read is started when the next tick is closer than this.

# Nobody can allocate on an empty GPU without making a context first, which shows for longer than these ticks.
_TICKS_OF_REST = 5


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
        self._gpus: list[OpenGpu] = []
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
        interval, now = self._assignment.interval, time.monotonic()
        if now >= self._next_tick:
            self._tick(now, everywhere=now >= self._end_of_rest)
        if self._steps is None and now >= self._next_sample:
            self._steps = self._sample()
            self._next_sample = max(self._next_sample + interval, now + interval / 2)
        while self._steps is not None:
            if not next(self._steps, False):
                self._steps, self.is_spent = None, not self._gpus or self._driver.has_changed()
            elif self._next_tick - time.monotonic() < _HEADROOM_SECONDS:
                break
        return self._pause_until(self._next_work)

    @property
    def _next_work(self) -> float:
        return self._next_tick if self._steps else min(self._next_tick, self._next_sample)

    def wait(self, listen: Listen) -> bool:
        """Until there is work, or `listen` has heard something. Returns whether it has."""
        if self._steps is None and self._pass_ticks(listen):
            return True
        return bool(listen(self._pause_until(self._next_work)))

    def _pass_ticks(self, listen: Listen) -> bool:
        """Do the ticks up to the next sample, for as long as they are on time and no GPU fails.

        They are most of our time. After each sleep the processor's caches are so cold that one call of a
        Python function adds a fifth to a tick. So while nothing changes, this makes none.
        """
        gpus, all_rest = self._gpus, self._all_rest
        due = [gpu for gpu in gpus if all_rest or not gpu.is_resting]
        until = self._next_sample if due == gpus else min(self._next_sample, self._end_of_rest)
        step = self._assignment.watch_interval * (_TICKS_OF_REST if all_rest else 1)
        probes = [gpu.probe() for gpu in due]
        heartbeat, patience, clock = self._heartbeat.cells, self._assignment.patience, time.monotonic
        tick, last_look, longest_gap = self._next_tick, self._last_look, self._longest_gap
        try:
            while tick < until and self._gpus is gpus and (pause := tick - clock()) > 0:
                heartbeat[GPU_CELL], heartbeat[DEADLINE_CELL] = NO_GPU, tick + patience
                if listen(pause):
                    return True
                now = clock()
                for index, (read_memory, handle, buffer, unchanged) in probes:
                    heartbeat[GPU_CELL] = index
                    if read_memory(handle, buffer) or buffer.raw != unchanged:
                        if all_rest:
                            return False
                        self._look_at(due)
                        probes = [gpu.probe() for gpu in due]
                        break
                if now - last_look > longest_gap and not all_rest:
                    longest_gap = now - last_look
                tick, last_look = tick + step, now
            return False
        finally:
            self._next_tick, self._last_look, self._longest_gap = tick, last_look, longest_gap

    def _pause_until(self, when: float) -> float:
        pause = max(when - time.monotonic(), 0)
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
            gpu = OpenGpu(device, index / self._driver.gpu_count, self._assignment)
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
        if everywhere:
            self._end_of_rest = now + _TICKS_OF_REST * self._assignment.watch_interval
        self._look_at([gpu for gpu in self._gpus if everywhere or not gpu.is_resting])
        self._plan_next_tick(now, all(gpu.is_resting for gpu in self._gpus))

    def _look_at(self, gpus: list[OpenGpu]) -> None:
        falls: list[Level] = []
        rises: list[Level] = []
        for gpu in gpus:
            self._heartbeat.enter(gpu.device.index)
            earlier = gpu.watcher.level
            try:
                if change := gpu.watcher.look():
                    (falls if (change.used or 0) < (earlier.used or 0) else rises).append(change)
                    self._has_newcomers |= gpu.note_change(change)
            except Exception as error:
                self._handle(gpu, error)
        # Falls first, or memory that moved from one GPU to another would be counted on both.
        self._changes += falls + rises
        if self._has_newcomers:  # The parent must read a newcomer's name while it lives.
            self._flush()

    def _plan_next_tick(self, now: float, all_rest: bool) -> None:
        """After a look, which may have come before its time."""
        step = self._assignment.watch_interval
        if not self._all_rest and now - self._last_look > self._longest_gap:
            self._longest_gap = now - self._last_look
        if all_rest and step:
            self._next_tick = self._end_of_rest = now + _TICKS_OF_REST * step
        elif self._all_rest and step:
            self._next_tick = now + step
        elif now >= self._next_tick:
            self._next_tick = max(self._next_tick + step, now + step / 2)
        self._last_look, self._all_rest = now, all_rest

    def _sample(self) -> Iterator[bool]:
        """One full sample, which yields wherever the watcher may cut in."""
        for gpu in self._gpus:
            if self._attempt(gpu, OpenGpu.read_costly):
                yield True
        self._tick(time.monotonic())
        readings = []
        for gpu in self._gpus:
            readings.append((gpu, self._attempt(gpu, self._read)))
            yield True
        if self._all_rest and not all(gpu.is_resting for gpu in self._gpus):
            self._plan_next_tick(self._last_look, all_rest=False)
        self._flush()
        live = [reading for gpu, reading in readings if reading and gpu in self._gpus]
        self._send(Sample(live, self._last_look, self._longest_gap))
        self._longest_gap = 0.0
        self._errors.clear()

    def _read(self, gpu: OpenGpu) -> GpuReading:
        reading = gpu.read(self._keep_change)
        self._send_xids(gpu)
        return reading

    def _keep_change(self, gpu: OpenGpu, change: Level) -> None:
        self._changes.append(change)
        self._has_newcomers |= gpu.note_change(change)

    def _attempt(self, gpu: OpenGpu, read: Callable[[OpenGpu], T]) -> T | None:
        if gpu not in self._gpus:
            return None
        self._heartbeat.promise(self._assignment.patience)
        self._heartbeat.enter(gpu.device.index)
        try:
            return read(gpu)
        except Exception as error:
            self._handle(gpu, error)
            return None

    def _handle(self, gpu: OpenGpu, error: Exception) -> None:
        if isinstance(error, GpuError):
            self._gpus = [other for other in self._gpus if other is not gpu]
            self._send_xids(gpu)  # They often name the cause.
            self._flush()
            self._send(GpuFailed(gpu.device.index, str(error)))
        elif repr(error) not in self._errors:
            self._errors.add(repr(error))
            self._send(SamplerError("".join(traceback.format_exception(error))))

    def _send_xids(self, gpu: OpenGpu) -> None:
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
