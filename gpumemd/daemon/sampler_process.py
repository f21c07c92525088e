"""One sampler process, from its start to its end."""

import asyncio
import contextlib
import logging
import pickle
import signal
import time
from collections.abc import Callable

from gpumemd.sampling.children.channel import HEADER_BYTES, encode
from gpumemd.sampling.children.launch import Launched
from gpumemd.sampling.children.process import GRACE_SECONDS
from gpumemd.sampling.readings import DriverFailed, GpuFailed, Message, SampleNow

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.5
_ENDED_FROM_OUTSIDE = (0, -signal.SIGKILL)


class SamplerProcess:
    def __init__(self, launched: Launched) -> None:
        assignment, self._process, self._line, self._heartbeat = launched
        self._patience = assignment.patience
        self._writer: asyncio.StreamWriter | None = None

    def ask_for_sample(self) -> None:
        if (
            self._writer
            and not self._writer.is_closing()
            and not self._writer.transport.get_write_buffer_size()
        ):
            self._writer.write(encode(SampleNow()))

    async def follow(self, deliver: Callable[[Message], None]) -> GpuFailed | DriverFailed | None:
        """Deliver its messages until it ends. Returns the fault if it hung or crashed."""
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: (self._writer or self._line).close())
            reader, self._writer = await asyncio.open_unix_connection(sock=self._line)
            listening = asyncio.create_task(self._listen(reader, deliver))
            stack.callback(listening.cancel)
            misses = 0
            # Two misses, because after the whole machine has paused the sampler is late too.
            while misses < 2 and not listening.done():
                until_due = min(self._heartbeat.seconds_left, self._patience)
                await asyncio.wait([listening], timeout=max(until_due, _RECHECK_SECONDS))
                misses = misses + 1 if self._heartbeat.seconds_left < 0 else 0
            if not listening.done():
                return self._blame("a call into NVML does not return")
            listening.result()
        if not await self._has_ended(GRACE_SECONDS) or self._process.returncode in _ENDED_FROM_OUTSIDE:
            return None
        if (status := self._process.returncode) > 0:
            return DriverFailed(f"the sampler ended with status {status}", is_ours=True)
        return self._blame(f"the sampler crashed ({signal.strsignal(-status)})")

    @staticmethod
    async def _listen(reader: asyncio.StreamReader, deliver: Callable[[Message], None]) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(HEADER_BYTES), "big")
                deliver(pickle.loads(await reader.readexactly(size)))
                await asyncio.sleep(0)  # After a stall, the clients' backlog is read beside this one.

    def _blame(self, reason: str) -> GpuFailed | DriverFailed:
        gpu = self._heartbeat.gpu
        return DriverFailed(reason) if gpu is None else GpuFailed(gpu, reason)

    async def _has_ended(self, seconds: float) -> bool:
        began = time.monotonic()
        while self._process.poll() is None:
            if (waited := time.monotonic() - began) > seconds:
                return False
            await asyncio.sleep(min(0.001 + waited / 10, 1))
        return True

    async def end(self) -> None:
        """The closed line has asked it to stop. Returns once it is gone, which a stuck one may never be."""
        if not await self._has_ended(GRACE_SECONDS):
            self._process.kill()
            if not await self._has_ended(GRACE_SECONDS):
                log.warning("sampler %d is stuck in the driver and cannot be killed", self._process.pid)
                await self._has_ended(float("inf"))
