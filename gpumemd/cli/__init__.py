"""The `gpumemd` command. Each subcommand is a module, loaded only when it is needed."""

import importlib
import sys

import click

from gpumemd import __version__
from gpumemd.errors import GpumemdError

_COMMANDS = ["serve", "run", "top", "jobs", "incidents", "explain", "trim", "inject"]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"gpumemd.cli.{cmd_name}"), cmd_name)
        return command


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, message="gpumemd %(version)s")
@click.pass_context
def gpumemd(context: click.Context) -> None:
    """Shows where GPU memory goes."""
    if not context.invoked_subcommand:
        click.echo(context.get_help())


def main() -> None:
    try:
        sys.exit(gpumemd.main(prog_name="gpumemd", standalone_mode=False))
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except GpumemdError as error:
        message, status = str(error), 1
    except click.Abort:
        sys.exit(130)
    click.echo(f"gpumemd: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
