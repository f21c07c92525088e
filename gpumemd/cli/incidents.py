"""`gpumemd incidents`: what went wrong, and why."""

from typing import Any

import click

from gpumemd.cli.views.options import RECORD_ID, record_filters, view_options


@click.command()
@click.argument("incident_id", metavar="[ID]", type=RECORD_ID, required=False)
@record_filters
@view_options
def incidents(
    incident_id: str | None,
    limit: int,
    as_json: bool,
    url: tuple[str, ...],
    token_file: str | None,
    **filters: Any,
) -> None:
    """List incidents with their verdicts, or explain the one with this ID."""
    # Imported here, so that `gpumemd --help` need not wait for rich.
    from gpumemd.cli.views.incident_output import print_incident, print_incidents
    from gpumemd.cli.views.nodes import daemons_at

    if incident_id is None:
        print_incidents(daemons_at(url, token_file), filters, limit, as_json)
    elif any(value is not None for value in filters.values()):
        raise click.UsageError("give an ID or filters, not both")
    else:
        print_incident(daemons_at(url, token_file), incident_id, as_json)
