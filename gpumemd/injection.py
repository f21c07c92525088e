"""The environment that makes Python processes start the agent."""

import os
from collections.abc import Mapping

NAME_VARIABLE = "GPUMEMD_CLIENT_NAME"
ALLOW_TRIM_VARIABLE = "GPUMEMD_ALLOW_TRIM"
RUN_VARIABLE = "GPUMEMD_RUN_SOCKETS"  # The abstract socket of each enclosing `gpumemd run`.

PACKAGE_DIRECTORY = os.path.dirname(os.path.abspath(__file__))


def python_path(environment: Mapping[str, str], package: str = PACKAGE_DIRECTORY) -> str:
    boot = os.path.join(package, "agent", "boot")
    return os.pathsep.join(filter(None, (boot, environment.get("PYTHONPATH"))))
