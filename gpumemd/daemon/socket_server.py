"""The Unix socket: one JSON object a line, in both directions."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import socket
import stat
from collections.abc import Awaitable, Callable
from typing import cast

from gpumemd import reports, sockets
from gpumemd.accounting.clients import Registry, TrackedClient
from gpumemd.errors import GpumemdError, Refusal
from gpumemd.model import TrimResult
from gpumemd.protocol import MOST_REPORT_BYTES
from gpumemd.reports import SocketMessage, SocketTrimRequest, TrimAnswer, TrimRequest

log = logging.getLogger(__name__)

TRIM_SECONDS = 10.0
TrimForUser = Callable[[SocketTrimRequest, int], Awaitable[list[TrimResult]]]


def listen(path: str | None) -> socket.socket | None:
    """Listen at `path`, or else at the first default that is ours to take."""
    if path:
        try:
            return _bind(path, directory_mode=0o755)
        except OSError as error:
            raise GpumemdError(f"cannot listen on {path}: {error.strerror or error}") from None
    problems = []
    for default, mode in ((sockets.SYSTEM_SOCKET, 0o755), (sockets.user_socket(), 0o700)):
        try:
            return _bind(default, mode, check=sockets.is_safe_default)
        except OSError as error:
            problems.append(f"{default}: {error.strerror or error}")
    log.warning("pools cannot be reported here without --socket (%s)", "; ".join(problems))
    return None


def _bind(path: str, directory_mode: int, check: Callable[[str], bool] = bool) -> socket.socket:
    directory = os.path.dirname(os.path.abspath(path))
    if not os.path.lexists(directory):
        os.makedirs(directory, directory_mode)
        os.chmod(directory, directory_mode)  # Whatever the umask.
    if not check(path):
        raise OSError("other users can write to its directory")
    if os.path.lexists(path):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError("a file that is no socket has that name")
        if other := sockets.connect(path):
            other.close()
            raise OSError("another daemon listens there")
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
        os.chmod(path, 0o666)  # Any user's job may report. Peer credentials say whose it is.
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


class Connection(asyncio.Protocol):
    def __init__(self, registry: Registry, trim: TrimForUser) -> None:
        self._registry, self._trim = registry, trim
        self._client: TrackedClient | None = None
        self._unfinished = b""
        self._skipping = False
        self._trim_ids = itertools.count(1)
        self._answers: dict[int, asyncio.Future[TrimAnswer]] = {}
        self._request: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = sockets.peer_of(transport.get_extra_info("socket"))
        try:
            self._client = self._registry.connect(self._peer, self)
        except Refusal as refusal:
            self._send({"error": str(refusal)})
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._client:
            self._registry.remove(self._client)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(Refusal(409, "the client left before it answered"))

    def pause_writing(self) -> None:
        self._transport.abort()  # It has left a whole buffer of answers unread.

    def hang_up(self) -> None:
        self._client = None
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if self._skipping:
            self._skipping = not lines
            lines, self._unfinished = lines[1:], self._unfinished if lines else b""
        if len(self._unfinished) > MOST_REPORT_BYTES:  # Refused at once, and its rest skipped.
            lines.append(self._unfinished)
            self._unfinished, self._skipping = b"", True
        for line in lines:
            if not self._client:
                return
            try:
                self._client.spend()
            except Refusal as refusal:
                self._send({"error": str(refusal)})
                self._rest()
                return
            if line.strip():
                self._handle(self._client, line)

    def _rest(self) -> None:
        """Read nothing for a while, so that a flood costs its sender and not the loop."""

        def resume() -> None:
            if not self._transport.is_closing():
                self._transport.resume_reading()

        if not self._transport.is_closing():
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(1, resume)

    def _handle(self, client: TrackedClient, line: bytes) -> None:
        try:
            message = reports.parse(SocketMessage, line)
            if message.trim:
                if self._request and not self._request.done():
                    raise Refusal(429, "trim: wait for the answer to the last request")
                self._request = asyncio.create_task(self._request_trim(message.trim))
                return
            if message.pid is not None:
                raise Refusal(422, "pid: on the socket a client speaks for itself only")
            self._registry.update(client, message)
        except Refusal as refusal:
            self._send({"error": str(refusal)})
            return
        client.allow_trim = message.allow_trim
        if message.trimmed and (answer := self._answers.get(message.trimmed.id)) and not answer.done():
            answer.set_result(message.trimmed)

    async def _request_trim(self, request: SocketTrimRequest) -> None:
        try:
            results = await self._trim(request, self._peer.uid)
            self._send({"results": [dataclasses.asdict(result) for result in results]})
        except Refusal as refusal:
            self._send({"error": str(refusal)})

    async def trim(self, request: TrimRequest) -> int:
        """Ask this client to trim. Returns how many bytes its pools gave up."""
        trim_id = next(self._trim_ids)
        self._answers[trim_id] = pending = asyncio.get_running_loop().create_future()
        self._send({"trim": {"id": trim_id, "pool": request.pool, "keep_bytes": request.keep_bytes}})
        try:
            answer: TrimAnswer = await asyncio.wait_for(pending, TRIM_SECONDS)
        except asyncio.TimeoutError:
            raise Refusal(504, f"the client did not answer within {TRIM_SECONDS:g} s") from None
        finally:
            del self._answers[trim_id]
        if answer.error:
            raise Refusal(409, answer.error)
        return answer.released_bytes

    def _send(self, message: object) -> None:
        if not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._transport.write(json.dumps(message).encode() + b"\n")
