"""A thread and a socket that a job cannot trip over, whatever it does with its own."""

import _thread
import os
import signal
import socket
from collections.abc import Callable
from typing import Any


def start_unseen_thread(run: Callable[[], None]) -> None:
    """Unknown to `threading`, since jobs wait for all of its threads. And deaf to signals: one that the job
    blocks, to wait for it, would otherwise land here and kill the job."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class WarySocket(socket.socket):
    """Non-blocking, and gives its descriptor up if the job has closed it: it may be the job's own by now."""

    def __init__(self, plain: socket.socket) -> None:
        super().__init__(fileno=plain.detach())
        self.setblocking(False)
        self._inode = os.fstat(self.fileno()).st_ino

    def _check(self) -> None:
        try:
            if os.fstat(self.fileno()).st_ino != self._inode:
                self.detach()
        except OSError:
            self.detach()

    def send(self, data: Any, flags: int = 0) -> int:
        self._check()
        return super().send(data, flags | socket.MSG_NOSIGNAL)

    def recv(self, size: int, flags: int = 0) -> bytes:
        self._check()
        return super().recv(size, flags)

    def close(self) -> None:
        self._check()
        super().close()
