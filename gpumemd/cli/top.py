"""`gpumemd top`: the ledger in a terminal."""

import os

import click

from gpumemd.cli.views.options import daemon_options


@click.command()
@click.option("--once", is_flag=True, help="Print once and exit, as when the output is piped.")
@daemon_options
def top(once: bool, url: str, token_file: str | None) -> None:
    """Show each GPU's ledger and its processes, live."""
    # Imported here, so that `gpumemd --help` need not wait for rich.
    from gpumemd.cli.views.layout import open_console, show, width_of
    from gpumemd.cli.views.overview import overview
    from gpumemd.cli.views.remote import RemoteDaemon

    daemon, console = RemoteDaemon(url, token_file), open_console()
    if once or not (os.isatty(0) and os.isatty(1)) or console.is_dumb_terminal:
        status, gpus, processes = overview(daemon.view_snapshot(), width_of(console))
        show(console, status + gpus + processes)
    else:
        from gpumemd.cli.views.live import LiveView

        LiveView(daemon, console).run()
