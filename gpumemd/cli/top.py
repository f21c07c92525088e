"""`gpumemd top`: the ledger in a terminal."""

import itertools
import os
import re
from dataclasses import asdict, replace

import click

from gpumemd.cli.options import Parsed
from gpumemd.cli.views.narrowing import Narrowing
from gpumemd.cli.views.options import view_options
from gpumemd.cli.views.orders import SORT_KEYS, RowOrder

Lists = tuple[list[str], ...]


def _parse_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise ValueError(f"{text!r} is not a name, or names with commas between them")
    return names


def _parse_gpus(text: str) -> list[str]:
    names = _parse_names(text)
    for name in names:
        if not re.fullmatch(r"\d+(:\d+)?|(gpu-|mig-)?[0-9a-f]{8}-\S+|mig-gpu-\S+", name, re.IGNORECASE):
            raise ValueError(f"{name!r} is not a GPU's index or UUID, or a MIG instance such as 0:1")
    return names


_NAMES, _GPUS = Parsed("names", _parse_names), Parsed("gpus", _parse_gpus)


@click.command()
@click.option("--once", is_flag=True, help="Print once and exit, as when the output is piped.")
@click.option("--user", type=_NAMES, multiple=True, help="Only these users' processes.")
@click.option(
    "--job",
    "--slurm-job",
    "--pod",
    type=_NAMES,
    multiple=True,
    help="Only these Slurm jobs, pods or job IDs.",
)
@click.option("--gpu", type=_GPUS, multiple=True, help="Only these GPUs: 0,1 or a UUID.")
@click.option(
    "--sort",
    type=click.Choice(list(SORT_KEYS), case_sensitive=False),
    default="gpu",
    help="The order of the processes.",
)
@click.option("--reverse", is_flag=True, help="Turn that order around.")
@view_options
def top(
    once: bool,
    user: Lists,
    job: Lists,
    gpu: Lists,
    sort: str,
    reverse: bool,
    as_json: bool,
    url: tuple[str, ...],
    token_file: str | None,
) -> None:
    """Show each GPU's ledger and its processes, live."""
    # Imported here, so that `gpumemd --help` need not wait for rich.
    from gpumemd.cli.views.layout import open_console, show, width_of
    from gpumemd.cli.views.nodes import daemons_at, node_data, print_json, survey
    from gpumemd.cli.views.overview import host_name, overview
    from gpumemd.cli.views.remote import RemoteDaemon

    narrowing = Narrowing(*(tuple(itertools.chain(*lists)) for lists in (user, job, gpu)))
    daemons, order, console = daemons_at(url, token_file), RowOrder(sort, reverse), open_console()
    if os.isatty(0) and os.isatty(1) and not (once or as_json or console.is_dumb_terminal):
        from gpumemd.cli.views.live import LiveView

        LiveView(daemons, narrowing, order, console).run()
        return

    found = survey(daemons, RemoteDaemon.view_snapshot, host_name)
    if as_json:
        nodes = []
        for each in found.answers:
            snapshot = narrowing.apply(each.value)
            rows = tuple(order.sort(snapshot.rows or (), lambda row: row))
            nodes.append(node_data(replace(each, value=replace(snapshot, rows=rows))))
        print_json([*nodes, *map(asdict, found.unanswered)] if found.is_of_several else nodes[0])
    else:
        status, gpus, processes = overview(found, narrowing, order, width_of(console))
        show(console, status + gpus + processes)
    found.finish()
