"""`gpumemd incidents`: what went wrong, and why."""

from typing import Any

import click

from gpumemd.cli.views.options import daemon_options


@click.command()
@click.argument("incident_id", metavar="[ID]", required=False)
@click.option("--since", metavar="TIME", help="An age such as 12h, a date, an ISO 8601 time or Unix seconds.")
@click.option("--until", metavar="TIME", help="Like --since.")
@click.option("--gpu", help="Only on the GPU with this index or UUID.")
@click.option("--pid", type=int, help="Only of this process.")
@click.option("--user", help="Only of this user.")
@click.option("--slurm-job", help="Only of this Slurm job.")
@click.option("--namespace", help="Only in this Kubernetes namespace.")
@click.option("--pod", help="Only of this pod.")
@click.option("--container-id", help="Only of the container whose ID starts so.")
@click.option("--limit", type=click.IntRange(1, 9999), default=20, help="How many of the newest to list.")
@daemon_options
def incidents(incident_id: str | None, limit: int, url: str, token_file: str | None, **filters: Any) -> None:
    """List incidents with their verdicts, or explain the one with this ID."""
    # Imported here, so that `gpumemd --help` need not wait for rich.
    from gpumemd.accounting.wording import STORE_DOWN
    from gpumemd.cli.local import with_internals
    from gpumemd.cli.views.incident_text import account, listing
    from gpumemd.cli.views.layout import open_console, show, width_of
    from gpumemd.cli.views.remote import RemoteDaemon

    is_filtered = any(value is not None for value in filters.values())
    if incident_id and is_filtered:
        raise click.UsageError("give an ID or filters, not both")
    daemon, console = RemoteDaemon(url, token_file), open_console()
    if incident_id:
        show(console, account(with_internals(daemon.incident(incident_id)), url, width_of(console)))
        return

    found = daemon.incidents(filters | {"limit": limit + 1})
    if found:
        show(console, listing(found[:limit], width_of(console)))
    else:
        click.echo("No incident matches." if is_filtered else "No incident is on record.")
    if len(found) > limit:
        click.echo("There are older ones; raise --limit or give --until.", err=True)
    if not daemon.snapshot().store_up:
        click.echo(STORE_DOWN, err=True)
