"""Asks clients to give their cached memory back, and measures what the driver got."""

import asyncio
from collections.abc import Awaitable, Callable

from gpumemd.accounting.joining import process_of
from gpumemd.accounting.node import Node
from gpumemd.daemon.admission import Admission, Seat
from gpumemd.errors import Refusal
from gpumemd.model import TrimResult
from gpumemd.reports import SocketTrimRequest, TrimAnswer, TrimRequest
from gpumemd.sampling.readings import remainder

TRIM_SECONDS = 10.0


class Trimmer:
    def __init__(self, node: Node, admission: Admission, fresh_sample: Callable[[], Awaitable[None]]) -> None:
        self._node, self._admission, self._fresh_sample = node, admission, fresh_sample

    async def trim_for_user(self, request: SocketTrimRequest, uid: int) -> list[TrimResult]:
        """Trim each of the user's clients that has this ID, name or PID. Root may trim anyone's."""
        permitted = self._admission.named(request.client, uid)
        # If none is willing, the first one's refusal says why. An HTTP client never is.
        willing = [seat for seat in permitted if seat.client.allow_trim] or permitted
        return list(await asyncio.gather(*(self.trim(seat, request) for seat in willing)))

    async def trim(self, seat: Seat, request: TrimRequest) -> TrimResult:
        client = seat.client
        if not seat.way_back:
            raise Refusal(409, f"client {client.name!r} reports over HTTP, so it cannot be asked to trim")
        if not client.allow_trim:
            raise Refusal(403, f"client {client.name!r} does not allow trims (see allow_trim)")
        before = await self._driver_figure(seat)
        wanted = {"pool": request.pool, "keep_bytes": request.keep_bytes}
        answer: TrimAnswer = await seat.way_back.ask("trim", wanted, TRIM_SECONDS)
        if answer.error:
            raise Refusal(409, answer.error)
        return TrimResult(
            client_id=client.id,
            pid=client.pid,
            pool_released_bytes=answer.released_bytes,
            driver_released_bytes=remainder(before, await self._driver_figure(seat)),
        )

    async def _driver_figure(self, seat: Seat) -> int | None:
        await self._fresh_sample()
        process = process_of(self._node, seat.client)
        return process.gpu_memory if process else None
