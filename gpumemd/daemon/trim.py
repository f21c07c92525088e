"""Asks clients to give their cached memory back, and measures what the driver got."""

import asyncio
from collections.abc import Awaitable, Callable

from gpumemd.accounting.clients import Registry, TrackedClient
from gpumemd.accounting.ledger import process_of
from gpumemd.accounting.node import Node
from gpumemd.errors import Refusal
from gpumemd.model import TrimResult
from gpumemd.reports import SocketTrimRequest, TrimRequest
from gpumemd.sampling.readings import remainder


class Trimmer:
    def __init__(self, node: Node, registry: Registry, fresh_sample: Callable[[], Awaitable[None]]) -> None:
        self._node, self._registry, self._fresh_sample = node, registry, fresh_sample

    async def trim_for_user(self, request: SocketTrimRequest, uid: int) -> list[TrimResult]:
        """Trim each of the user's clients that has this ID, name or PID. Root may trim anyone's."""
        named = [each for each in self._registry if request.client in (each.id, each.name, str(each.pid))]
        if not named:
            raise Refusal(404, f"no client has the ID, name or PID {request.client!r}")
        permitted = [client for client in named if uid in (0, client.uid) or not client.line]
        if not permitted:
            raise Refusal(403, f"client {request.client!r} belongs to another user")
        # If none is willing, the first one's refusal says why. An HTTP client never is.
        willing = [client for client in permitted if client.allow_trim] or permitted
        return list(await asyncio.gather(*(self.trim(client, request) for client in willing)))

    async def trim(self, client: TrackedClient, request: TrimRequest) -> TrimResult:
        if not client.line:
            raise Refusal(409, f"client {client.name!r} reports over HTTP, so it cannot be asked to trim")
        if not client.allow_trim:
            raise Refusal(403, f"client {client.name!r} does not allow trims (see allow_trim)")
        await self._fresh_sample()
        before = self._driver_figure(client)
        released = await client.line.trim(request)
        await self._fresh_sample()
        return TrimResult(
            client_id=client.id,
            pid=client.pid,
            pool_released_bytes=released,
            driver_released_bytes=remainder(before, self._driver_figure(client)),
        )

    def _driver_figure(self, client: TrackedClient) -> int | None:
        process = process_of(self._node, client)
        return process.gpu_memory if process else None
