"""`gpumemd explain`: what is in a running job's GPU memory."""

import json
import os
import socket
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gpumemd import sockets
from gpumemd.cli import local
from gpumemd.cli.explanation_text import process_lines
from gpumemd.cli.options import PATH, duration, option
from gpumemd.cli.views.options import daemon_options
from gpumemd.errors import GpumemdError
from gpumemd.explanation import ProcessContents
from gpumemd.injection import RUN_VARIABLE
from gpumemd.protocol import LONGEST_RECORDING_SECONDS

_PATIENCE_SECONDS = 15  # Longer than the daemon's.


@click.command()
@click.argument("pid", type=click.IntRange(min=1))
@click.option(
    "--for",
    "seconds",
    type=duration("1s", f"{LONGEST_RECORDING_SECONDS}s"),
    help="Record for this long, then show what grew.",
)
@click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
@option("--socket", "The daemon's socket, if it is not at a default place.", type=PATH)
@daemon_options
def explain(
    pid: int, seconds: float | None, wants_json: bool, socket: Path | None, url: str, token_file: str | None
) -> None:
    """Show what is in the GPU memory of a running job, and which variable or line holds it.

    Your own jobs need nothing more. With --token-file it asks the daemon at --url, about anyone's.
    """
    from pydantic import TypeAdapter  # Here, so that `gpumemd --help` need not wait for it.

    from gpumemd.cli.views.remote import RemoteDaemon

    patience = (seconds or 0) + _PATIENCE_SECONDS
    answer: Any
    if token_file:
        answer = RemoteDaemon(url, token_file).post(
            f"processes/{pid}/explain", {"seconds": seconds}, patience
        )
    elif click.get_current_context().get_parameter_source("url") is ParameterSource.COMMANDLINE:
        raise click.UsageError("over HTTP this needs the daemon's token; give --token-file")
    else:
        answer = local.ask(_connect(pid, socket), {"explain": {"pid": pid, "seconds": seconds}}, patience)
    contents = TypeAdapter(ProcessContents).validate_python(answer)
    click.echo(json.dumps(answer, indent=2) if wants_json else "\n".join(process_lines(contents)))


def _connect(pid: int, path: Path | None) -> socket.socket:
    """To the `gpumemd run` that started the process, which needs no daemon. Else to the daemon."""
    if run := next(filter(None, map(sockets.connect, _sockets_of_runs(pid))), None):
        return run
    try:
        return local.connect(path)
    except GpumemdError as error:
        raise GpumemdError(f"PID {pid} is under no `gpumemd run` of yours, and {error}") from None


def _sockets_of_runs(pid: int) -> list[str]:
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return []
    names = next((entry.partition("=")[2] for entry in entries if entry.startswith(f"{RUN_VARIABLE}=")), "")
    return ["\0" + name for name in names.split()]
