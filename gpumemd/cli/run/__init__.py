"""`gpumemd run`: `time -v` for GPU memory."""

import contextlib
import json
import os
import time
from pathlib import Path

import click

from gpumemd.cli.options import PATH, duration
from gpumemd.cli.run import summary
from gpumemd.cli.run.collector import Collector
from gpumemd.cli.run.command import Command, environment_as_given, exit_like
from gpumemd.injection import ALLOW_TRIM_VARIABLE, NAME_VARIABLE, RUN_VARIABLE, python_path
from gpumemd.sampling.helper import PeakHelper
from gpumemd.sampling.peaks import HostMeasure, Watch

_START_PATIENCE_SECONDS = 3.0  # A driver that is slower to start holds the command up no further.


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--json", "json_file", type=PATH, help="Also save the report to this file.")
@click.option("--interval", type=duration("1ms", "1m"), default="5ms", help="Time between samples.")
@click.option(
    "--host",
    type=click.Choice(["rss", "pss", "uss"], case_sensitive=False),
    default="rss",
    help="The measure of host memory. PSS and USS briefly stall the command once a second.",
)
@click.option("--name", help="The name under which its pools are reported. Default: the script's.")
@click.option("--allow-trim", is_flag=True, help="Let `gpumemd trim` empty its caches.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    json_file: Path | None,
    interval: float,
    host: HostMeasure,
    name: str | None,
    allow_trim: bool,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND, then print the peak GPU and host memory of all its processes."""
    helper = PeakHelper()
    if json_file and (
        json_file.is_dir() or not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK)
    ):
        raise click.UsageError(f"cannot write the report to {json_file}")  # Now, not after hours of work.
    collector = Collector()
    environment = environment_as_given() | {
        "PYTHONPATH": python_path(os.environ),
        RUN_VARIABLE: f"{os.environ.get(RUN_VARIABLE, '')} {collector.name}".strip(),
        **({NAME_VARIABLE: name} if name else {}),
        **({ALLOW_TRIM_VARIABLE: "1"} if allow_trim else {}),
    }
    everything_below = Watch(os.getpid(), itself=False, descendants=True, interval=interval, host=host)
    helper.watch(everything_below, _START_PATIENCE_SECONDS)

    started = time.monotonic()
    try:
        running = Command(command, environment)
    except (OSError, ValueError) as error:
        click.echo(f"gpumemd: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", err=True)
        exit_like(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.
    collector.start()
    # At once, in case the command is brief, and then often, so that a crash of NVML loses little.
    outcome = running.wait(each_second=helper.peaks)
    seconds = time.monotonic() - started

    peaks = helper.peaks(last=True)
    collector.finish()
    report = summary.as_json(peaks, collector, outcome, seconds, host)
    text = summary.as_text(report)
    try:
        if json_file:
            json_file.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        text += f"\ngpumemd: cannot write {json_file}: {error.strerror}"
    with contextlib.suppress(OSError):
        click.echo(text, err=True)
    helper.stop()
    exit_like(outcome.status)
