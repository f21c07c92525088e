"""Tells whether a signal was sent to `run` alone, or to more processes and so to the command as well.

The kernel does not say. So an idle fork stands beside the command with all signals blocked: if it has the
signal too, then the signal went to the whole group, or to every process of the job.
"""

import contextlib
import ctypes
import os
import signal
import socket
from collections.abc import Sequence

from gpumemd.sampling.children.process import WITNESS_NAME

_SWEEP = 0
_ANSWER_SECONDS = 1.0


class Witness:
    """Make it before any thread. `in_own_group`, it hears only what is sent to each process."""

    def __init__(self, command: Sequence[str], in_own_group: bool) -> None:
        self._line, theirs = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.pid = os.fork()
        if not self.pid:
            try:
                _stand_by(theirs, command, in_own_group)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()

    def takes(self, number: int) -> bool:
        """Whether it has this signal, which it then gives up."""
        with contextlib.suppress(OSError):
            self._line.sendall(bytes([number]), socket.MSG_NOSIGNAL)
            self._line.settimeout(_ANSWER_SECONDS)
            try:
                return self._line.recv(1) == b"y"
            except TimeoutError:  # The group was stopped, and only we have been continued.
                os.kill(self.pid, signal.SIGCONT)
                self._line.settimeout(None)
                return self._line.recv(1) == b"y" and number != signal.SIGCONT
        return False

    def sweep(self) -> None:
        """Forget the signals that it had at the last sweep too. They were not sent to us."""
        self.takes(_SWEEP)

    def dismiss(self) -> None:
        self._line.close()
        with contextlib.suppress(OSError):
            os.kill(self.pid, signal.SIGCONT)
            os.waitpid(self.pid, 0)


def _stand_by(line: socket.socket, command: Sequence[str], in_own_group: bool) -> None:
    os.closerange(0, line.fileno())  # Or the command's pipes and terminal would stay open.
    os.closerange(line.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    if in_own_group:
        os.setpgid(0, 0)
    _look_like(command)
    stale: set[int] = set()
    while question := line.recv(1):
        for number in stale if question[0] == _SWEEP else ():
            while signal.sigtimedwait([number], 0):
                pass
        has_it = question[0] != _SWEEP and signal.sigtimedwait(question, 0)
        stale = set(signal.sigpending()) if question[0] == _SWEEP else stale - set(question)
        line.send(b"y" if has_it else b"n")


def _look_like(command: Sequence[str]) -> None:
    """So that `pkill -f` reaches it if it reaches the command, and `pkill gpumemd` does not."""
    with open("/proc/self/comm", "w") as name:
        name.write(WITNESS_NAME)
    with open("/proc/self/stat") as stat:
        start, end = map(int, stat.read().rpartition(") ")[2].split()[45:47])
    if start:
        title = os.fsencode(" ".join([WITNESS_NAME, *command]))[: end - start - 1]
        ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
