"""Keeps samplers running. One reads all healthy GPUs; a GPU that fails gets a sampler of its own.

That way a GPU that hangs or crashes the library takes down only its own sampler on each retry.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from gpumemd.sampling.children import process as child
from gpumemd.sampling.children.heartbeat import Pulse
from gpumemd.sampling.readings import Assignment, DriverFailed, DriverStarted, GpuFailed, Message, Sample

log = logging.getLogger(__name__)

CALL_PATIENCE = 3.0  # Calls stall for some 200 ms in normal use.
RETRY_PATIENCE = 8.0
PROBATION_SECONDS = 60.0
_CHECK_SECONDS = 0.5
_ENDED_FROM_OUTSIDE = (0, -signal.SIGTERM, -signal.SIGKILL)


def _retry_pauses() -> Iterator[float]:
    yield from (0.5, 1, 2, 4)
    while True:
        yield 8


class SamplerProcess:
    def __init__(self, assignment: Assignment, env: dict[str, str]) -> None:
        descriptor = Pulse.allocate()
        try:
            self._pulse = Pulse(descriptor)
            self._pulse.promise(child.START_SECONDS)
            self._process, self._connection = child.spawn(
                "gpumemd.sampling.sampler", pass_fds=[descriptor], env=env
            )
        finally:
            os.close(descriptor)
        with contextlib.suppress(ConnectionError):  # If it is dead already, `follow` will say so.
            child.Channel(self._connection).send((assignment, descriptor))

    async def follow(self, deliver: Callable[[Message], None]) -> GpuFailed | DriverFailed | None:
        """Deliver its messages until it ends. Returns the fault if it hung or crashed."""
        reader, writer = await asyncio.open_unix_connection(sock=self._connection)
        listening = asyncio.create_task(self._listen(reader, deliver))
        try:
            misses = 0
            # Two misses, because after the whole machine has paused the sampler is late too.
            while misses < 2 and not listening.done():
                await asyncio.wait([listening], timeout=_CHECK_SECONDS)
                misses = misses + 1 if self._pulse.overdue else 0
            if not listening.done():
                return self._blame("a call into NVML does not return")
        finally:
            listening.cancel()
            writer.close()
        if not await self._has_ended(child.GRACE_SECONDS) or self._process.returncode in _ENDED_FROM_OUTSIDE:
            return None
        status = self._process.returncode
        return self._blame(f"the sampler crashed ({signal.strsignal(-status) if status < 0 else status})")

    @staticmethod
    async def _listen(reader: asyncio.StreamReader, deliver: Callable[[Message], None]) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(child.HEADER_BYTES), "big")
                deliver(pickle.loads(await reader.readexactly(size)))

    def _blame(self, reason: str) -> GpuFailed | DriverFailed:
        gpu = self._pulse.gpu
        return DriverFailed(reason) if gpu is None else GpuFailed(gpu, reason)

    async def _has_ended(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._process.poll() is None:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(min(seconds / 100, 1))
        return True

    async def end(self) -> None:
        """The closed line has asked it to stop. Returns once it is gone, which a stuck one may never be."""
        if not await self._has_ended(child.GRACE_SECONDS):
            self._process.kill()
            if not await self._has_ended(child.GRACE_SECONDS):
                log.warning("sampler %d is stuck in the driver and cannot be killed", self._process.pid)
                await self._has_ended(float("inf"))


class Supervisor:
    def __init__(
        self, assignment: Assignment, env: dict[str, str], deliver: Callable[[Message], None]
    ) -> None:
        self._assignment, self._env, self._deliver = assignment, env, deliver
        self._main: asyncio.Task[None] | None = None
        self._set_aside: dict[int, asyncio.Task[None]] = {}
        self._endings: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        """Start the main sampler, or start it afresh so that it takes a recovered GPU back."""
        if self._main:
            self._main.cancel()
        self._main = asyncio.create_task(self._sample_healthy_gpus())

    async def stop(self) -> None:
        tasks = [*filter(None, [self._main]), *self._set_aside.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._endings:
            await asyncio.wait(self._endings, timeout=child.GRACE_SECONDS + 1)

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
            self._set_aside[message.gpu] = asyncio.create_task(self._sample_alone(message.gpu))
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
            sampler = SamplerProcess(assignment, self._env)
        except OSError as error:
            deliver(DriverFailed(f"the sampler cannot be started: {error.strerror}"))
            return
        try:
            fault = await sampler.follow(deliver)
        finally:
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
