"""The engine on an asyncio loop, with its samplers and its socket. The daemon and `run` are built on it."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING

from gpumemd.accounting.clients import TrackedClient
from gpumemd.daemon.admission import Admission
from gpumemd.daemon.connection import Connection, Switchboard
from gpumemd.daemon.inquiry import explain_process
from gpumemd.daemon.supervisor import Supervisor
from gpumemd.daemon.watchdog import Watchdog
from gpumemd.errors import Refusal
from gpumemd.model import as_json
from gpumemd.sampling.children.launch import Launched
from gpumemd.sampling.readings import Assignment, DriverFailed, GpuFailed, Message, Sample, Xid
from gpumemd.watching.feeder import Feeder

if TYPE_CHECKING:
    from gpumemd.reports import SocketMessage

_LATE_SECONDS = 0.5
_LAST_READING_SECONDS = 1.5
_TURNS_TO_ACCEPT = 5  # Of the loop, from a connection that waits to its seat.


class Core:
    """`publish` is called after each refresh of the engine."""

    def __init__(
        self,
        feeder: Feeder,
        admission: Admission,
        assignment: Assignment,
        env: dict[str, str],
        publish: Callable[[], None],
    ) -> None:
        self._feeder, self._admission, self._publish = feeder, admission, publish
        self._node = feeder.engine.node
        self.watchdog = Watchdog()
        self.switchboard = Switchboard(admission, self.watchdog, self.serve)
        self._supervisor = Supervisor(assignment, env, self._receive, self.watchdog)
        self._refreshed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def running(
        self, listener: socket.socket | None, sampler: Launched | None = None
    ) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._cancel_timer)
            stack.push_async_callback(self._supervisor.stop)
            self._supervisor.launched_early = sampler
            self._supervisor.start()
            self.refresh()
            if listener:
                accept = partial(Connection, self.switchboard)
                loop = asyncio.get_running_loop()
                stack.callback(
                    (await loop.create_unix_server(accept, sock=listener, backlog=socket.SOMAXCONN)).close
                )
            yield

    @property
    def is_ready(self) -> bool:
        """Whether the first attempt at a sample is over, however it went."""
        return self._node.sampled_at is not None or self._node.problem is not None

    async def wait_until_ready(self) -> None:
        while not self.is_ready:
            await self._refreshed.wait()

    async def fresh_sample(self) -> None:
        """Wait until the driver's figures are newer than this call, if any GPU is being read."""
        asked = time.monotonic()
        self._supervisor.ask_for_sample()
        while any(gpu.reading and gpu.last_look < asked for gpu in self._node.gpus):
            await self._refreshed.wait()

    async def finish(self) -> None:
        """Take in what the clients and the samplers have yet to tell, and record all that waits."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(self.fresh_sample(), self._drain()), _LAST_READING_SECONDS)
        self.refresh(final=True)

    async def _drain(self) -> None:
        for _ in range(_TURNS_TO_ACCEPT):
            await asyncio.sleep(0)
        while any(seat.way_back and seat.way_back.has_backlog for seat in self._admission.seats.values()):
            await asyncio.sleep(0.001)

    async def serve(self, request: SocketMessage, asker: TrackedClient) -> object:
        if not (wanted := request.explain):
            raise Refusal(404, "only a daemon takes this request")
        return as_json(await explain_process(self._node, self._admission, wanted.pid, wanted.seconds, asker))

    def _receive(self, message: Message) -> None:
        with self.watchdog.guard(f"applying a sampler's {type(message).__name__}"):
            self._feeder.receive(message)
        if isinstance(message, Sample | GpuFailed | DriverFailed | Xid):
            self.refresh()

    def refresh(self, late: bool = False, final: bool = False) -> None:
        """Runs on each sample, and by a timer when none comes."""
        self._cancel_timer()
        interval = self._feeder.engine.options.interval
        pause = min(interval, 1) if late else interval + _LATE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(pause, self.refresh, True)
        with self.watchdog.guard("keeping the ledger"):
            self._feeder.refresh(final, (seat.client.host for seat in self._admission.seats.values()))
            self._admission.refresh(time.monotonic())
        with self.watchdog.guard("publishing"):
            self._publish()
        self._refreshed.set()
        self._refreshed = asyncio.Event()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
