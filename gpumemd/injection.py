"""The environment that makes Python processes start the agent."""

import os
from collections.abc import Mapping

NAME_VARIABLE = "GPUMEMD_CLIENT_NAME"
ALLOW_TRIM_VARIABLE = "GPUMEMD_ALLOW_TRIM"
RUN_VARIABLE = "GPUMEMD_RUN_SOCKETS"  # The abstract socket of each enclosing `gpumemd run`.
LINES_VARIABLE = "GPUMEMD_RUN_LINES"  # Set by `run --lines`.
SNAPSHOT_VARIABLE = "GPUMEMD_RUN_SNAPSHOT"  # Its FILE.

PACKAGE_DIRECTORY = os.path.dirname(os.path.abspath(__file__))


def python_path(environment: Mapping[str, str], package: str = PACKAGE_DIRECTORY) -> str:
    boot = os.path.join(package, "agent", "boot")
    return os.pathsep.join(filter(None, (boot, environment.get("PYTHONPATH"))))


def snapshot_of(path: str, pid: int) -> str:
    """Where one process saves its snapshot, since a job may have several that record."""
    stem, extension = os.path.splitext(path)
    return f"{stem}.{pid}{extension}"
