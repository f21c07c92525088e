"""Takes the Unix socket's place in the file system."""

import logging
import os
import socket
import stat
from collections.abc import Callable

from gpumemd import sockets
from gpumemd.errors import GpumemdError

log = logging.getLogger(__name__)


def listen(path: str | None) -> socket.socket | None:
    """Listen at `path`, or else at the first default that is ours to take."""
    if path:
        try:
            return _bind(path, directory_mode=0o755)
        except OSError as error:
            raise GpumemdError(f"cannot listen on {path}: {error.strerror or error}") from None
    problems = []
    for default, mode in ((sockets.SYSTEM_SOCKET, 0o755), (sockets.user_socket(), 0o700)):
        try:
            return _bind(default, mode, check=sockets.is_safe_default)
        except OSError as error:
            problems.append(f"{default}: {error.strerror or error}")
    log.warning("pools cannot be reported here without --socket (%s)", "; ".join(problems))
    return None


def _bind(path: str, directory_mode: int, check: Callable[[str], bool] = bool) -> socket.socket:
    directory = os.path.dirname(os.path.abspath(path))
    if not os.path.lexists(directory):
        os.makedirs(directory, directory_mode)
        os.chmod(directory, directory_mode)  # Whatever the umask.
    if not check(path):
        raise OSError("other users can write to its directory")
    if os.path.lexists(path):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError("a file that is no socket has that name")
        if other := sockets.connect(path):
            other.close()
            raise OSError("another daemon listens there")
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
        os.chmod(path, 0o666)  # Any user's job may report. Peer credentials say whose it is.
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener
