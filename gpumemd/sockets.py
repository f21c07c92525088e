"""Where a daemon and the jobs on its host find each other, and whom a job may trust there."""

import os
import socket
import stat
import struct
from typing import NamedTuple

SOCKET_VARIABLE = "GPUMEMD_SOCKET"
SYSTEM_SOCKET = "/run/gpumemd/gpumemd.sock"


class Peer(NamedTuple):
    """The kernel's word on who is at the other end. The PID is 0 if it is outside our namespace."""

    pid: int
    uid: int


def peer_of(connection: socket.SocketType) -> Peer:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return Peer(*struct.unpack("iII", credentials)[:2])


def user_socket() -> str:
    # Not under XDG_RUNTIME_DIR, which batch jobs lack and which goes at logout.
    return f"/tmp/gpumemd-{os.geteuid()}/gpumemd.sock"


def is_safe_default(path: str) -> bool:
    """Whether no other user can have put a socket at this default path. Only root writes to /run."""
    try:
        directory = os.lstat(os.path.dirname(path))
    except OSError:
        return False
    if not stat.S_ISDIR(directory.st_mode):
        return False
    if path == SYSTEM_SOCKET:
        return not directory.st_mode & stat.S_IWOTH
    return directory.st_uid == os.geteuid() and not directory.st_mode & 0o077


def connect(path: str) -> socket.socket | None:
    """A non-blocking connection, or None at once if nobody listens there."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        connection.setblocking(False)  # Whatever the job's default timeout.
        connection.connect(path)
    except OSError:
        connection.close()
        return None
    return connection


def daemon_paths() -> list[str]:
    """Where to look for the daemon, in order."""
    if path := os.environ.get(SOCKET_VARIABLE, "").strip():
        return [path]
    return list(filter(is_safe_default, (SYSTEM_SOCKET, user_socket())))


def connect_to_daemon(path: str | None = None) -> socket.socket | None:
    return next(filter(None, map(connect, [path] if path else daemon_paths())), None)
