"""Keeps two daemons out of one state directory."""

import fcntl
import os
from pathlib import Path

from gpumemd.errors import GpumemdError


def lock_directory(directory: Path) -> int:
    """Makes it if need be. The lock lasts until the returned descriptor is closed; no exec inherits it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(directory / "gpumemd.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise GpumemdError(
                f"another daemon uses the state directory {directory}; stop it, or give another --state-dir"
            ) from None
        raise
    return descriptor
