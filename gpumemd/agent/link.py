"""One connection to a listener. No call blocks, whatever the other end does."""

import json
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from gpumemd import sockets
from gpumemd.agent.isolation import WarySocket
from gpumemd.injection import RUN_VARIABLE
from gpumemd.protocol import MOST_REPORT_BYTES

Json = dict[str, Any]


class Link:
    def __init__(self, connect: Callable[[], socket.socket | None]) -> None:
        self._connect = connect
        self.connection: WarySocket | None = None
        self._last_state: Json | None = None
        self._unsent = self._unread = b""

    def send(self, state: Json, events: Json) -> None:
        """Send the state if it changed, and the events in any case. Connects or reconnects as needed."""
        for _ in range(2):  # A daemon that was restarted is noticed only by a failing write.
            if not self.connection and (fresh := self._connect()):
                self.connection = WarySocket(fresh)
            if not self.connection:
                return
            # While the other end is not reading, states can wait: only the latest matters.
            is_news = state != self._last_state and not self._unsent
            if (is_news or events) and len(self._unsent) < MOST_REPORT_BYTES:
                self._unsent += json.dumps(state | events, separators=(",", ":")).encode() + b"\n"
                self._last_state = state
            try:
                if self._unsent:
                    self._unsent = self._unsent[self.connection.send(self._unsent) :]
            except BlockingIOError:
                pass
            except OSError:
                self.close()
                continue
            return

    def receive(self) -> list[Json]:
        try:
            data = self.connection.recv(MOST_REPORT_BYTES) if self.connection else b""
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data or len(self._unread) > MOST_REPORT_BYTES:
            self.close()
            return []
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def resend(self) -> None:
        self._last_state = None

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = self._last_state = None
        self._unsent = self._unread = b""


def links_to_runs() -> list[Link]:
    return [Link(partial(sockets.connect, "\0" + name)) for name in os.environ.get(RUN_VARIABLE, "").split()]
