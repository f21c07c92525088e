"""A thread, a lock and a socket that a job cannot trip over, whatever it does with its own."""

import _socket
import contextlib
import fcntl
import os
import sys
import termios
from _thread import LockType
from collections.abc import Callable

from gpumemd.agent.imports import unpatched
from gpumemd.sockets import peer_of

_threads = unpatched("_thread")
_signals = sys.modules["_signal"]  # Its calls run no Python code, so Ctrl-C cannot land inside one.
new_lock: Callable[[], LockType] = _threads.allocate_lock


def start_unseen_thread(run: Callable[[], None]) -> None:
    """Start a real thread that `threading` does not list, since jobs wait for all of those.

    It takes no signals: one that the job blocks, to wait for it, would otherwise land here and kill the job.
    """
    mask = _signals.pthread_sigmask(_signals.SIG_BLOCK, ())
    try:
        _signals.pthread_sigmask(_signals.SIG_BLOCK, _signals.valid_signals())
        _threads.start_new_thread(run, ())
    finally:
        _signals.pthread_sigmask(_signals.SIG_SETMASK, mask)


class Bell:
    """One thread waits until another rings. Each is a single call, so an interrupt leaves nothing held."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._lock.acquire()

    def ring(self) -> None:
        try:  # noqa: SIM105
            self._lock.release()
        except RuntimeError:  # It has rung already.
            pass

    def wait(self, seconds: float) -> bool:
        return self._lock.acquire(timeout=max(seconds, 0))


def pause(seconds: float) -> None:
    """Like `time.sleep`, which under gevent would run the job's other greenlets."""
    Bell().wait(seconds)


class Stopped(BaseException):
    """Raised by an errand's `wait`."""


Wait = Callable[[float], None]


class Errand:
    """Work in a thread of its own. It must be out of the frameworks before the interpreter shuts down."""

    def __init__(self, work: Callable[[Wait], None]) -> None:
        self.is_done = False
        self._stop, self._done = Bell(), Bell()
        start_unseen_thread(lambda: self._run(work))

    def _run(self, work: Callable[[Wait], None]) -> None:
        with contextlib.suppress(Stopped):
            work(self._wait)
        self.is_done = True
        self._done.ring()

    def _wait(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Stopped

    def stop(self, patience: float) -> None:
        self._stop.ring()
        if not self.is_done:
            self._done.wait(patience)


class WarySocket:
    """Non-blocking, and gives its descriptor up if the job has closed it: it may be the job's own by now."""

    def __init__(self, path: str, buffer_bytes: int) -> None:
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._inode = os.fstat(self._socket.fileno()).st_ino
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, buffer_bytes)
            self.buffer_bytes = self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF)
            self._socket.connect(path)
            # Anyone can take an abstract name once its `run` has ended, and reports quote the job.
            if path.startswith("\0") and peer_of(self._socket).uid not in (0, os.geteuid()):
                raise ConnectionRefusedError
        except OSError:
            self.close()
            raise

    def _checked(self) -> _socket.socket:
        try:
            if os.fstat(self._socket.fileno()).st_ino != self._inode:
                self._socket.detach()
        except OSError:
            self._socket.detach()
        return self._socket

    def send(self, data: bytes) -> int:
        return self._checked().send(data, _socket.MSG_NOSIGNAL)

    def receive(self, size: int) -> bytes:
        return self._checked().recv(size)

    def unread_bytes(self) -> int:
        """How much of the send buffer the other end has yet to read."""
        if (descriptor := self._checked().fileno()) < 0:
            raise ConnectionError("the job closed the descriptor")
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)

    def close(self) -> None:
        self._checked().close()
