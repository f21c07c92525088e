"""A job's side of the sampler that answers questions. A fault of that sampler never reaches the job.

Each question has a connection of its own, and no descriptor or lock outlasts it. So an interrupt, a signal
handler, a fork or a job that closes all its files cannot put the answers out of step.
"""

import contextlib
import os
import socket
import subprocess
import time
import weakref
from typing import Any

from gpumemd.sampling.children.channel import Channel
from gpumemd.sampling.children.process import GRACE_SECONDS, spawn
from gpumemd.sockets import peer_of
from gpumemd.watching.messages import Leave, Request

_BACKLOG = 8
_STALLED_PATIENCE_SECONDS = 0.02


class Asker:
    """Stopped by `stop`, by being collected, or at exit. In a forked child it is as good as stopped."""

    def __init__(self) -> None:
        self._address = f"\0gpumemd-sampler-{os.urandom(8).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(_BACKLOG)
            process = spawn("answer", listener)
        self._owner = os.getpid()
        self.is_stalled = False  # An answer was overdue. Until one comes, nobody is kept waiting again.
        self.stop = weakref.finalize(self, _stop, process, self._address, self._owner)

    @property
    def is_usable(self) -> bool:
        return self.stop.alive and os.getpid() == self._owner

    def ask(self, request: Request, patience: float) -> Any:
        """The answer, or None if the sampler is stalled, has crashed or was stopped."""
        began = time.monotonic()
        patience = _STALLED_PATIENCE_SECONDS if self.is_stalled else patience
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                _connect(connection, self._address, 0 if self.is_stalled else patience)
                connection.settimeout(patience)
                Channel(connection).send(request)
                answer, self.is_stalled = Channel(connection).receive(), False
        except (TimeoutError, BlockingIOError) as error:
            if isinstance(error, TimeoutError) and time.monotonic() < began + patience:
                raise  # By the job's own alarm handler.
            self.is_stalled = True
        except (ConnectionError, EOFError):
            self.stop()
        else:
            return answer
        return None


def _connect(connection: socket.socket, address: str, patience: float) -> None:
    """Raises `BlockingIOError` if the queue stays full of questions that have not been answered."""
    deadline = time.monotonic() + patience
    connection.setblocking(False)
    while True:
        try:
            connection.connect(address)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.001)
    if (
        peer_of(connection).pid != os.getpid()
    ):  # We made the listener. After a crash, anyone can take its name.
        raise ConnectionRefusedError


def _stop(process: "subprocess.Popen[bytes]", address: str, owner: int) -> None:
    if os.getpid() != owner:
        process.returncode = 0  # It is the parent's to wait for.
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        _connect(connection, address, 0)
        Channel(connection).send(Leave())
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
