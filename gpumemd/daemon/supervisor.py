"""Keeps samplers running. One reads all healthy GPUs; a GPU that fails gets a sampler of its own.

That way a GPU that hangs or crashes the library takes down only its own sampler on each retry.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from gpumemd.daemon.sampler_process import SamplerProcess
from gpumemd.daemon.watchdog import Watchdog
from gpumemd.sampling.children.launch import Launched, launch
from gpumemd.sampling.children.process import GRACE_SECONDS
from gpumemd.sampling.readings import (
    Assignment,
    DriverFailed,
    DriverStarted,
    GpuFailed,
    Message,
    Sample,
    SamplerError,
)

RETRY_PATIENCE = 8.0
PROBATION_SECONDS = 60.0
_PART = "sampling"


def _retry_pauses() -> Iterator[float]:
    yield from (0.5, 1, 2, 4)
    while True:
        yield 8


class Supervisor:
    def __init__(
        self,
        assignment: Assignment,
        env: dict[str, str],
        deliver: Callable[[Message], None],
        watchdog: Watchdog,
    ) -> None:
        self._assignment, self._env, self._pass_on, self._watchdog = assignment, env, deliver, watchdog
        self.launched_early: Launched | None = None  # Taken as the first main sampler.
        self._running: set[SamplerProcess] = set()
        self._had_error = False
        self._main: asyncio.Task[None] | None = None
        self._set_aside: dict[int, asyncio.Task[None]] = {}
        self._endings: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        """Start the main sampler, or start it afresh so that it takes a recovered GPU back."""
        if self._main:
            self._main.cancel()
        self._main = self._watchdog.keep_running(_PART, self._sample_healthy_gpus)

    def ask_for_sample(self) -> None:
        for sampler in self._running:
            sampler.ask_for_sample()

    def _deliver(self, message: Message) -> None:
        match message:
            case SamplerError(details):
                self._had_error = True
                self._watchdog.failed(_PART, details)
            case DriverFailed(reason, is_ours=True) if not self._had_error:
                self._watchdog.failed(_PART, reason)
            case Sample() | DriverFailed():
                if not self._had_error:
                    self._watchdog.recovered(_PART)
                self._had_error = False
        self._pass_on(message)

    async def stop(self) -> None:
        tasks = [*filter(None, [self._main]), *self._set_aside.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._endings:
            await asyncio.wait(self._endings, timeout=GRACE_SECONDS + 1)

    async def _sample_healthy_gpus(self) -> None:
        pauses = _retry_pauses()
        while True:
            started = time.monotonic()
            skip = frozenset(self._set_aside)
            await self._run(self._assignment._replace(skip=skip), self._from_main)
            if time.monotonic() - started > PROBATION_SECONDS:
                pauses = _retry_pauses()
            if self._set_aside.keys() <= skip:  # Otherwise the culprit is out, and the rest need not wait.
                await asyncio.sleep(started + next(pauses) - time.monotonic())

    def _from_main(self, message: Message) -> None:
        if isinstance(message, GpuFailed) and message.gpu not in self._set_aside:
            self._set_aside[message.gpu] = self._watchdog.keep_running(
                _PART, partial(self._sample_alone, message.gpu)
            )
        elif isinstance(message, DriverFailed):
            while self._set_aside:
                self._set_aside.popitem()[1].cancel()
        self._deliver(message)

    async def _sample_alone(self, gpu: int) -> None:
        healthy_since: float | None = None

        def deliver(message: Message) -> None:
            nonlocal healthy_since
            if isinstance(message, DriverStarted | DriverFailed):  # The main sampler speaks for the driver.
                return
            self._deliver(message)
            if isinstance(message, Sample) and message.gpus:
                healthy_since = healthy_since or time.monotonic()
                if time.monotonic() - healthy_since > PROBATION_SECONDS and gpu in self._set_aside:
                    self._set_aside.pop(gpu).cancel()
                    self.start()

        for pause in _retry_pauses():
            started, healthy_since = time.monotonic(), None
            await self._run(self._assignment._replace(only=gpu, patience=RETRY_PATIENCE), deliver)
            await asyncio.sleep(started + pause - time.monotonic())

    async def _run(self, assignment: Assignment, deliver: Callable[[Message], None]) -> None:
        """One sampler's life. It is waited for, so that stuck ones cannot pile up."""
        try:
            early, self.launched_early = self.launched_early, None
            sampler = SamplerProcess(early or launch(assignment, self._env))
        except OSError as error:
            deliver(DriverFailed(f"the sampler cannot be started: {error.strerror}", is_ours=True))
            return
        self._running.add(sampler)
        try:
            fault = await sampler.follow(deliver)
        finally:
            self._running.remove(sampler)
            ending = self._in_background(sampler.end())
        if fault:
            deliver(fault)
        # The exception: the next main sampler skips the GPU that this one is stuck on.
        if not (isinstance(fault, GpuFailed) and assignment.only is None):
            await asyncio.shield(ending)

    def _in_background(self, ending: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(ending)
        self._endings.add(task)
        task.add_done_callback(self._endings.discard)
        return task
