"""Fetches incidents from the nodes, and prints them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from gpumemd.cli.local import with_internals
from gpumemd.cli.views.incident_text import account, listing
from gpumemd.cli.views.layout import open_console, show, styled, width_of
from gpumemd.cli.views.nodes import all_records, node_data, print_json, survey_records
from gpumemd.cli.views.remote import RemoteDaemon


def print_incidents(
    daemons: Sequence[RemoteDaemon], filters: Mapping[str, Any], limit: int, as_json: bool
) -> None:
    found = survey_records(daemons, lambda daemon: daemon.incidents({**filters, "limit": limit + 1}))
    records = sorted(all_records(found), key=lambda each: -each.value.time)
    shown, console = records[:limit], open_console()
    if as_json:
        print_json(list(map(node_data, shown)))
    elif not shown:
        is_filtered = any(value is not None for value in filters.values())
        click.echo("No incident matches." if is_filtered else "No incident is on record.")
    else:
        for node in dict.fromkeys(each.node for each in shown):
            lines = listing([each.value for each in shown if each.node == node], width_of(console))
            show(console, [styled(node, "bold cyan"), *lines] if found.is_of_several else lines)
    if len(records) > limit:
        click.echo("There are older ones; raise --limit or give --until.", err=True)
    found.finish()


def print_incident(daemons: Sequence[RemoteDaemon], incident_id: str, as_json: bool) -> None:
    found = survey_records(daemons, lambda daemon: daemon.incident(incident_id))
    answer = next((each for each in found.answers if each.value), None)
    if not (answer and answer.value):
        found.fail_to_find(f"there is no incident {incident_id!r}")
    incident, console = with_internals(answer.value), open_console()
    if as_json:
        print_json(node_data(replace(answer, value=incident)))
    else:
        lines = account(incident, answer.url, width_of(console))
        show(console, [styled(answer.node, "bold cyan"), *lines] if found.is_of_several else lines)
    found.finish()
