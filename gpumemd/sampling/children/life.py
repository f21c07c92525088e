"""The life of a sampler process, which cannot outlive its parent by more than a grace period."""

import contextlib
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from gpumemd.sampling.children.process import GRACE_SECONDS, PROCESS_NAME
from gpumemd.sampling.host.procfs import ProcFs

_CHECK_MILLISECONDS = 1000


def work_for(parent: int, work: Callable[[socket.socket], None], may_fork: bool) -> NoReturn:
    """`work` is given the socket that the parent passed as standard input.

    Its closing tells of the parent's end, unless the parent is a user's program, which `may_fork`.
    """
    with open("/proc/self/comm", "w") as name:
        name.write(PROCESS_NAME)
    line = socket.socket(fileno=0)
    line.setblocking(True)
    threading.Thread(target=_leave_with, args=(parent, line, may_fork), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        work(line)
    os._exit(0)  # The parent is waiting, and there is nothing to tidy.


def _leave_with(parent: int, line: socket.socket, may_fork: bool) -> None:
    def program() -> int:
        stat = ProcFs().stat(parent)
        return stat.stack_start if stat else 0  # It moves when the parent runs another program.

    hangup, first_program = select.poll(), program()
    hangup.register(line, select.POLLRDHUP)
    timeout = _CHECK_MILLISECONDS if may_fork else None
    while not hangup.poll(timeout) and os.getppid() == parent and program() in (0, first_program):
        pass
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
    time.sleep(GRACE_SECONDS)  # The main thread leaves by itself, unless it is stuck in the driver.
    os.kill(os.getpid(), signal.SIGKILL)
