"""Messages between a sampler and its parent. Both ends are our own code, so pickle is safe."""

import pickle
import select
import socket
from typing import Any

HEADER_BYTES = 4


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER_BYTES, "big") + body


class Channel:
    """A blocking end of the line."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, message: object) -> None:
        self._connection.sendall(encode(message), socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(HEADER_BYTES), "big")))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := self._connection.recv(size - len(data))):
                raise EOFError
            data += chunk
        return data


def wait_for_news(connections: list[socket.socket], seconds: float) -> list[socket.socket]:
    """Sleep, but wake if another end speaks or leaves. Returns the connections on which one did."""
    return select.select(connections, (), (), max(seconds, 0))[0]
