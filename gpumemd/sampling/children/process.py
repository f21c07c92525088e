"""Starts the processes in which NVML lives, and carries messages to and from them.

NVML's calls can block, hang for good or crash, and a loaded library cannot follow a driver upgrade.
"""

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from gpumemd.injection import PACKAGE_DIRECTORY

PROCESS_NAME = "gpumemd-sampler"
HEADER_BYTES = 4

START_SECONDS = 20.0  # Without persistence mode, starting NVML wakes every GPU.

# A GPU has frozen after its monitor was killed in mid-call, so a child is asked first.
GRACE_SECONDS = 2.0


def spawn(
    module: str, *, pass_fds: Sequence[int] = (), env: Mapping[str, str] | None = None
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Run `module` in a new interpreter, which does not inherit the caller's CUDA state as a fork would."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # Whatever the job's default timeout.
    package_home = os.path.dirname(PACKAGE_DIRECTORY)
    search_path = os.pathsep.join(map(os.path.abspath, [*filter(None, sys.path), package_home]))
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-S", "-m", module],  # -S starts faster, and keeps an injected agent out.
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env={**os.environ, **(env or {}), "PYTHONPATH": search_path},
            cwd="/",
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C is for the parent, which then stops its child in order.
        )
    return process, ours


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER_BYTES, "big") + body


class Channel:
    """A blocking end of the line between parent and child. Both are our own code, so pickle is safe."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: object) -> None:
        self.connection.sendall(encode(message), socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(HEADER_BYTES), "big")))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := self.connection.recv(size - len(data))):
                raise EOFError
            data += chunk
        return data

    def has_news(self, seconds: float) -> bool:
        """As `wait`, but in whole milliseconds, and safe in a job that has over 1,024 descriptors."""
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def wait(self, seconds: float) -> bool:
        """Sleep, but wake and return True if the other end speaks or leaves."""
        return bool(select.select([self.connection], (), (), max(seconds, 0))[0])


def work_for_parent(work: Callable[[Channel], None]) -> NoReturn:
    """A child's whole life. It cannot outlive its parent by more than the grace period."""
    with open("/proc/self/comm", "w") as name:
        name.write(PROCESS_NAME)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        work(Channel(socket.socket(fileno=0)))
    os._exit(0)  # The parent is waiting, and there is nothing to tidy.


def _leave_with_parent(parent: int) -> None:
    hangup = select.poll()
    hangup.register(0, select.POLLRDHUP)
    # A fork of the parent keeps the line open, so the parent's PID is checked too.
    while not hangup.poll(2000) and os.getppid() == parent:
        pass
    time.sleep(GRACE_SECONDS)  # The main thread leaves by itself, unless it is stuck in the driver.
    os._exit(1)
