"""A client on the Unix socket: one JSON object a line, in both directions."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import select
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from gpumemd import sockets
from gpumemd.accounting.clients import TrackedClient
from gpumemd.daemon.admission import Admission, Seat
from gpumemd.daemon.turns import Turns
from gpumemd.daemon.watchdog import Watchdog
from gpumemd.errors import Refusal
from gpumemd.protocol import MOST_REPORT_BYTES
from gpumemd.units import KIB, MIB

if TYPE_CHECKING:
    from gpumemd.reports import SocketMessage

MOST_UNREAD_BYTES_PER_USER = 32 * MIB
_READ_BYTES = 16 * KIB
_REST_SECONDS = 1.0

Serve = Callable[["SocketMessage", TrackedClient], Awaitable[object]]
"""Answers a request, given its sender."""


@dataclass
class Switchboard:
    """What all connections share. With `only_uid`, no other user but root is let in."""

    admission: Admission
    watchdog: Watchdog
    serve: Serve
    only_uid: int | None = None
    turns: Turns = field(default_factory=Turns)
    unread: Counter[int] = field(default_factory=Counter)
    buffer: bytearray = field(default_factory=lambda: bytearray(_READ_BYTES))


class Connection(asyncio.BufferedProtocol):
    def __init__(self, board: Switchboard) -> None:
        self._board = board
        self._seat: Seat | None = None
        self._unread = bytearray()
        self._is_queued = self._is_skipping = self._has_closed = False
        self._resting_until = 0.0
        self._question_ids = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._request: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = sockets.peer_of(transport.get_extra_info("socket"))
        with self._board.watchdog.guard("admitting a client"):
            try:
                if self._board.only_uid is None or self._peer.uid in (0, self._board.only_uid):
                    self._seat = self._board.admission.connect(self._peer, self)
            except Refusal as refusal:
                self._send({"error": str(refusal)})
        if not self._seat:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_closed = True
        if not self._is_queued:
            self._leave()

    def _leave(self) -> None:
        self._discard(len(self._unread))
        if self._seat:
            self._board.admission.remove(self._seat)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(Refusal(409, "the client left before it answered"))

    def pause_writing(self) -> None:
        self._transport.abort()  # It has left a whole buffer of answers unread.

    def hang_up(self) -> None:
        self._seat = None
        self._transport.abort()

    @property
    def has_backlog(self) -> bool:
        if self._is_queued or self._has_closed:
            return self._is_queued
        poller = select.poll()
        poller.register(self._transport.get_extra_info("socket").fileno(), select.POLLIN)
        return bool(poller.poll(0))

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._board.buffer

    def buffer_updated(self, nbytes: int) -> None:
        data, board = self._board.buffer[:nbytes], self._board
        if self._is_skipping:
            _, line_end, data = data.partition(b"\n")
            self._is_skipping = not line_end
        self._unread += data
        board.unread[self._peer.uid] += len(data)
        if b"\n" in data and not self._is_queued:
            self._is_queued = True
            if len(self._unread) >= _READ_BYTES or not board.turns.is_idle:
                self._transport.pause_reading()
            board.turns.add(self._peer.uid, self._take_line)
        elif self._is_queued:
            self._transport.pause_reading()
        elif len(self._unread) > MOST_REPORT_BYTES:
            self._skip_line(f"a report may have at most {MOST_REPORT_BYTES} bytes")
        elif len(self._unread) > _READ_BYTES and board.unread[self._peer.uid] > MOST_UNREAD_BYTES_PER_USER:
            self._skip_line(f"one user's unfinished reports may have {MOST_UNREAD_BYTES_PER_USER} bytes")

    def _skip_line(self, why: str) -> None:
        self._send({"error": why})
        self._discard(len(self._unread))
        self._is_skipping = True

    def _discard(self, size: int) -> None:
        del self._unread[:size]
        self._board.unread[self._peer.uid] -= size

    def _take_line(self) -> bool:
        size = self._unread.index(b"\n") + 1
        line = bytes(self._unread[: size - 1])
        self._discard(size)
        with self._board.watchdog.guard("reading a report"):
            if self._seat and line.strip():
                self._read(self._seat, line)
            elif self._seat:
                self._spend(self._seat)
        self._is_queued = b"\n" in self._unread
        if self._has_closed and not self._is_queued:
            self._leave()
        elif not self._is_queued:
            self._resume()
        return self._is_queued

    def _spend(self, seat: Seat) -> bool:
        """Over its rate, nothing is read for a while, so that a flood costs its sender and not the loop."""
        try:
            seat.spend()
        except Refusal as refusal:
            self._send({"error": str(refusal)})
            self._discard(self._unread.rfind(b"\n") + 1)
            if not self._transport.is_closing():
                self._transport.pause_reading()
                self._resting_until = time.monotonic() + _REST_SECONDS
            return False
        return True

    def _resume(self) -> None:
        if (rest := self._resting_until - time.monotonic()) > 0:
            asyncio.get_running_loop().call_later(rest + 0.01, self._resume)
        elif not self._transport.is_closing():
            self._transport.resume_reading()

    def _read(self, seat: Seat, line: bytes) -> None:
        from gpumemd import reports  # Here, so that `run` loads pydantic only for a command that reports.

        try:
            if self._spend(seat):
                self._handle(seat, reports.parse(reports.SocketMessage, line))
        except Refusal as refusal:
            self._send({"error": str(refusal)})

    def _handle(self, seat: Seat, message: SocketMessage) -> None:
        client, board = seat.client, self._board
        if message.child_ended:
            board.admission.child_ended(client, message.child_ended)
        elif message.is_request:
            if self._request and not self._request.done():
                raise Refusal(429, "wait for the answer to the last request")
            self._request = asyncio.create_task(self._answer(message, client))
        elif message.pid is not None:
            raise Refusal(422, "pid: on the socket a client speaks for itself only")
        else:
            board.admission.update(client, message)
            client.allow_trim = message.allow_trim
            if message.ending:
                client.note_ending(message.ending, message.at, time.monotonic())
            if (reply := message.reply) and (answer := self._answers.get(reply.id)) and not answer.done():
                answer.set_result(reply)

    async def _answer(self, request: SocketMessage, asker: TrackedClient) -> None:
        with self._board.watchdog.guard("answering a request"):
            try:
                self._send(await self._board.serve(request, asker))
            except Refusal as refusal:
                self._send({"error": str(refusal)})

    async def ask(self, kind: str, request: dict[str, Any], seconds: float) -> Any:
        """Send this client a request, and return the part of a later report that answers it."""
        question_id = next(self._question_ids)
        self._answers[question_id] = pending = asyncio.get_running_loop().create_future()
        self._send({kind: {"id": question_id, **request}})
        try:
            return await asyncio.wait_for(pending, seconds)
        except asyncio.TimeoutError:
            raise Refusal(504, f"the client did not answer within {seconds:g} s") from None
        finally:
            del self._answers[question_id]

    def _send(self, message: object) -> None:
        if not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._transport.write(json.dumps(message).encode() + b"\n")
