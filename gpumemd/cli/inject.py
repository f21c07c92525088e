"""`gpumemd inject`: the agent for programs that `gpumemd run` does not start, as in a container."""

import os
import shutil
from pathlib import Path

import click

from gpumemd.cli.options import PATH
from gpumemd.errors import GpumemdError
from gpumemd.injection import PACKAGE_DIRECTORY, python_path


@click.command()
@click.argument("directory", type=PATH, required=False)
def inject(directory: Path | None) -> None:
    """Print the PYTHONPATH with which every Python process reports its pools.

    With DIRECTORY, copy the agent there first, for a container that mounts it.
    """
    package = Path(PACKAGE_DIRECTORY)
    if directory:
        package = directory / "gpumemd"
        try:
            ignore = shutil.ignore_patterns("__pycache__", "static")
            shutil.copytree(PACKAGE_DIRECTORY, package, ignore=ignore, dirs_exist_ok=True)
        except OSError as error:
            raise GpumemdError(f"cannot copy the agent to {directory}: {error.strerror or error}") from None
    click.echo(f"PYTHONPATH={python_path({} if directory else os.environ, str(package))}")
