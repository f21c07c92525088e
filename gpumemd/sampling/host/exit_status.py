"""The exit status of a process that is not our child."""

import contextlib
import ctypes
import fcntl
import os
import struct

_SYS_PIDFD_OPEN = 434  # On every architecture. Not all builds of Python have `os.pidfd_open`.
_PIDFD_INFO = struct.Struct("Q52xi")  # struct pidfd_info: what is asked for, and the wait status.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 0x8

_libc = ctypes.CDLL(None)


def shell_status(wait_status: int) -> int:
    """A signal counts as 128 plus its number."""
    return 128 + os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


class ExitWatch:
    """Holds a pidfd, through which Linux 6.15 and later tell the status once the process is reaped."""

    def __init__(self, pid: int) -> None:
        self._descriptor: int = _libc.syscall(_SYS_PIDFD_OPEN, pid, 0)

    def status(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            answer = fcntl.ioctl(self._descriptor, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            told, wait_status = _PIDFD_INFO.unpack(answer)
            if told & _PIDFD_INFO_EXIT:
                return shell_status(wait_status)
        return None

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
