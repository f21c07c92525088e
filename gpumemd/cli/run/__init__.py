"""`gpumemd run`: `time -v` for GPU memory."""

import contextlib
import gc
import json
import os
import resource
import signal
import sys
from pathlib import Path

import click

from gpumemd import sockets
from gpumemd.cli.options import PATH, duration
from gpumemd.cli.run.command import Outcome, RunningCommand, environment_as_given, exit_like
from gpumemd.cli.run.lines import FLAG, CommandWithLines
from gpumemd.cli.run.relay import Relay
from gpumemd.injection import (
    ALLOW_TRIM_VARIABLE,
    LINES_VARIABLE,
    NAME_VARIABLE,
    RUN_VARIABLE,
    SNAPSHOT_VARIABLE,
    python_path,
)
from gpumemd.sampling.children.launch import CALL_PATIENCE, Launched, launch
from gpumemd.sampling.readings import Assignment
from gpumemd.watching.messages import TreeMeasure, Watch

_SAMPLE_SECONDS = 0.5


@click.command(cls=CommandWithLines, context_settings={"allow_interspersed_args": False})
@click.option("--json", "json_file", type=PATH, help="Also save the report to this file.")
@click.option(
    FLAG,
    metavar="[FILE]",
    help="Record PyTorch's allocations, and show what was live at the peak by line. "
    "FILE gets a snapshot for memory_viz.",
)
@click.option("--interval", type=duration("1ms", "1m"), default="5ms", help="Time between samples.")
@click.option(
    "--host",
    type=click.Choice(["estimate", "rss", "pss", "uss"], case_sensitive=False),
    default="estimate",
    help="The measure of host memory. The estimate counts shared pages once. PSS and USS stall the command.",
)
@click.option("--name", help="The name under which its pools are reported. Default: the script's.")
@click.option("--allow-trim", is_flag=True, help="Let `gpumemd trim` empty its caches.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    json_file: Path | None,
    lines: str | None,
    interval: float,
    host: TreeMeasure,
    name: str | None,
    allow_trim: bool,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND, then print the peak GPU and host memory of all its processes."""
    snapshot = PATH.convert(lines, None, None) if lines else None
    # Now, not after hours of work.
    if json_file and (
        json_file.is_dir() or not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK)
    ):
        raise click.UsageError(f"cannot write the report to {json_file}")
    if snapshot and not (
        os.access(snapshot.parent, os.W_OK) and (snapshot.is_file() or not snapshot.exists())
    ):
        raise click.UsageError(f"cannot write the snapshot to {snapshot}")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    relay = Relay(command)
    assignment = Assignment(max(_SAMPLE_SECONDS, interval), interval, False, CALL_PATIENCE, sensors=False)
    sampler = _launch_early(assignment)
    # Imported after the forks, which so stay small, and while the sampler starts NVML.
    gc.disable()
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]  # asyncio then does without it.
    from gpumemd.cli.run.observer import Observer
    from gpumemd.cli.run.text import as_text
    from gpumemd.model import as_json

    gc.freeze()  # No collection goes through the modules, now or at the exit.
    gc.enable()

    order = Watch(os.getpid(), itself=False, descendants=True, interval=interval, host=host)
    observer = Observer(order, assignment, snapshot)
    environment = environment_as_given() | {
        "PYTHONPATH": python_path(os.environ),
        RUN_VARIABLE: f"{os.environ.get(RUN_VARIABLE, '')} {observer.socket_name}".strip(),
        **({NAME_VARIABLE: name} if name else {}),
        **({ALLOW_TRIM_VARIABLE: "1"} if allow_trim else {}),
        **({LINES_VARIABLE: "1"} if lines is not None else {}),
        **({SNAPSHOT_VARIABLE: str(snapshot)} if snapshot else {}),
    }
    observer.start(sampler)
    try:
        running = RunningCommand(command, environment)
    except (OSError, ValueError) as error:
        click.echo(f"gpumemd: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", err=True)
        exit_like(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Now that the command has its own.
    observer.command_started()
    outcome = running.wait(relay)
    _tell_daemon(running.pid, outcome)

    report = observer.finish(running.pid, outcome)
    text = (
        as_text(report, wants_lines=lines is not None)
        if report
        else "gpumemd: there is no report, as watching the command failed"
    )
    try:
        if json_file and report:
            json_file.write_text(json.dumps(report, indent=2, default=as_json) + "\n")
    except OSError as error:
        text += f"\ngpumemd: cannot write {json_file}: {error.strerror}"
    with contextlib.suppress(OSError):
        click.echo(text, err=True)
    relay.close()
    observer.join()
    exit_like(outcome.status)


def _launch_early(assignment: Assignment) -> Launched | None:
    try:
        return launch(assignment, {})
    except OSError:  # The observer tries again, and says why it cannot.
        return None


def _tell_daemon(pid: int, outcome: Outcome) -> None:
    """Kernels before 6.15 tell an exit status to the parent alone."""
    with contextlib.suppress(OSError):
        if connection := sockets.connect_to_daemon():
            with connection:
                message = {"child_ended": {"pid": pid, "status": outcome.shell_status}}
                connection.send(json.dumps(message).encode() + b"\n")
