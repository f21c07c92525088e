"""Accepts HTTP connections, and drops those that are too many or take too long.

Uvicorn counts and times a connection only between requests, and past its own limit it refuses the newcomer,
which may be Prometheus. Here the connection that has been quiet for longest makes room.
"""

import asyncio
import logging
import socket
import time
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from gpumemd.ratelimit import RateLimit
from gpumemd.web import limits

log = logging.getLogger(__name__)

_ACCEPT_RETRY_SECONDS = 0.1


class _Parser(h11.Connection):
    """Each piece of a body costs microseconds, and one read can hold tens of thousands."""

    _pieces = 0

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request):
            self._pieces = 0
        elif isinstance(event, h11.Data):
            self._pieces += 1
        return h11.NEED_DATA if self.is_flooded else event

    @property
    def is_flooded(self) -> bool:
        return self._pieces > limits.MOST_BODY_PIECES


class HttpConnection(H11Protocol):
    """Always has a deadline: for the request to arrive, for the answer to be taken, or for being idle."""

    def __init__(self, acceptor: "Acceptor", accepted: socket.socket) -> None:
        super().__init__(acceptor.config, acceptor.state, {})
        self.conn = self._parser = _Parser(h11.SERVER, limits.MOST_HEAD_BYTES)
        self.active_at = time.monotonic()
        self._acceptor = acceptor
        self._phase = "request"
        self._deadline = self.loop.call_later(limits.REQUEST_SECONDS, self.drop)
        self._patience = limits.SLOW_READER_SECONDS
        self._stall: tuple[float, asyncio.TimerHandle] | None = None
        self._opening = self.loop.create_task(
            self.loop.connect_accepted_socket(lambda: self, accepted, ssl=self.config.ssl)
        )
        self._opening.add_done_callback(self._opened)

    def _opened(self, opening: "asyncio.Task[Any]") -> None:
        if opening.cancelled() or opening.exception():  # A failed TLS handshake is the peer's to report.
            self.drop()

    def drop(self) -> None:
        self._forget()
        if self.transport:
            self.transport.abort()
        else:
            # Not at once: the task closes the socket when it is cancelled, but only if it has started.
            self.loop.call_soon(self._opening.cancel)

    def _forget(self) -> None:
        self._deadline.cancel()
        self._end_stall()
        self._acceptor.open.discard(self)
        self._acceptor.slow.pop(self, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        sent_ahead = 0 if self.transport.is_closing() else len(self.conn.trailing_data[0])
        if self._parser.is_flooded or sent_ahead > limits.MOST_HEAD_BYTES:
            self.drop()
        else:
            self._follow_phase()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._phase == "response":
            self._phase = "answered"
        self._follow_phase()

    def _follow_phase(self) -> None:
        """Only a new phase brings a new deadline, so a trickle of bytes gains no time."""
        if self.conn.their_state is h11.SEND_BODY or (
            self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]
        ):
            phase, seconds = "request", limits.REQUEST_SECONDS
        elif self.cycle and not self.cycle.response_complete:
            phase, seconds = "response", limits.RESPONSE_SECONDS
        else:
            phase, seconds = "idle", limits.IDLE_SECONDS
        if phase == self._phase or self not in self._acceptor.open:
            return
        self._phase, self.active_at = phase, time.monotonic()
        self._deadline.cancel()
        self._deadline = self.loop.call_later(seconds, self.drop)
        if not self._stall:
            self._patience = limits.SLOW_READER_SECONDS
            self._acceptor.slow.pop(self, None)

    def pause_writing(self) -> None:
        super().pause_writing()
        timer = self.loop.call_later(max(self._patience, 0), self._acceptor.note_slow_reader, self)
        self._stall = time.monotonic(), timer

    def resume_writing(self) -> None:
        super().resume_writing()
        self.active_at = time.monotonic()
        self._end_stall()

    def _end_stall(self) -> None:
        if self._stall:
            (began, timer), self._stall = self._stall, None
            timer.cancel()
            self._patience -= time.monotonic() - began


class Acceptor:
    """Counts a connection from the moment that it takes a descriptor, which is before its TLS handshake."""

    def __init__(self, listener: socket.socket, config: uvicorn.Config, state: ServerState) -> None:
        self.config, self.state = config, state
        self.open: set[HttpConnection] = set()
        self.slow: dict[HttpConnection, None] = {}  # In the order in which they became slow.
        self._listener = listener
        self._most = limits.most_connections()
        self._warnings = RateLimit(per_second=1 / 60, burst=1)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._listener.listen(socket.SOMAXCONN)
        is_waiting = asyncio.Event()
        while True:
            is_waiting.clear()
            loop.add_reader(self._listener.fileno(), is_waiting.set)
            try:
                await is_waiting.wait()
            finally:
                loop.remove_reader(self._listener.fileno())
            try:
                # Few enough that each is answered before later ones can push it out.
                for _ in range(self._most // 8 + 1):
                    self._admit(self._listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:
                self._make_room(f"cannot accept an HTTP connection ({error.strerror})")
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)

    def _admit(self, accepted: socket.socket) -> None:
        if len(self.open) >= self._most:
            self._make_room(f"{self._most} HTTP connections are open")
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.open.add(HttpConnection(self, accepted))

    def _make_room(self, reason: str) -> None:
        if self._warnings.allow():
            log.warning("%s; the quietest ones are being closed", reason)
        if self.open:
            min(self.open, key=lambda each: each.active_at).drop()

    def note_slow_reader(self, connection: HttpConnection) -> None:
        """Each keeps an answer in memory."""
        if connection in self.open:
            self.slow[connection] = None
        if len(self.slow) > limits.MOST_SLOW_READERS:
            next(iter(self.slow)).drop()
