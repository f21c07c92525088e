"""Fetches jobs from the nodes, and prints them."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import click

from gpumemd.cli.text import printable
from gpumemd.cli.views.job_list import job_list
from gpumemd.cli.views.job_report import job_report
from gpumemd.cli.views.layout import open_console, show, width_of
from gpumemd.cli.views.nodes import Answer, all_records, node_data, print_json, survey, survey_records
from gpumemd.cli.views.remote import RemoteDaemon
from gpumemd.cli.views.whole_job import WholeJob, latest_first, latest_job
from gpumemd.model import Incident, Job
from gpumemd.units import counted

_POLL_SECONDS = 0.5
_MOST_RECORDS = 100  # Of one name on one node.
_MOST_INCIDENTS = 10_000
_INCIDENT_LAG_SECONDS = 60  # A kill can be noticed after the job's end.


def print_jobs(
    daemons: Sequence[RemoteDaemon], filters: Mapping[str, Any], limit: int, as_json: bool
) -> None:
    found = survey_records(daemons, lambda daemon: daemon.jobs({**filters, "limit": limit + 1}))
    records = latest_first(all_records(found))
    if as_json:
        print_json(list(map(node_data, records[:limit])))
    elif records:
        console = open_console()
        show(console, job_list(records[:limit], found.is_of_several, width_of(console)))
    else:
        is_filtered = any(value is not None for value in filters.values())
        click.echo("No job matches." if is_filtered else "No job is on record.")
    if len(records) > limit:
        click.echo("There are more; raise --limit, or give --ended or --until.", err=True)
    found.finish()


def print_job(
    daemons: Sequence[RemoteDaemon], name: str, filters: Mapping[str, Any], wait: float, as_json: bool
) -> None:
    namespace, _, job = name.rpartition("/")
    query = {**filters, "job": job, "limit": _MOST_RECORDS} | ({"namespace": namespace} if namespace else {})
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline and _is_running(daemons, query):
        time.sleep(_POLL_SECONDS)

    found = survey_records(daemons, lambda daemon: daemon.jobs(query))
    records = all_records(found)
    if not records:
        found.fail_to_find(f"there is no job {name!r}")
    whole = WholeJob(latest_job(records), found.unanswered)
    if as_json:
        print_json(whole.data() if found.is_of_several else node_data(whole.parts[0]))
    else:
        console = open_console()
        show(console, job_report(whole, _incidents(daemons, whole.parts), width_of(console)))
    if others := len(records) - len(whole.parts):
        option = "--slurm-job" if whole.owner.slurm_job == job else "--pod"
        hint = f"This is the latest. `gpumemd jobs {option} {job}` lists {counted(others, 'other record')}."
        click.echo(printable(hint), err=True)
    found.finish()


def _is_running(daemons: Sequence[RemoteDaemon], query: Mapping[str, Any]) -> bool:
    found = survey(daemons, lambda daemon: daemon.jobs({**query, "running": True}), lambda _: None)
    return any(each.value for each in found.answers)


def _incidents(daemons: Sequence[RemoteDaemon], parts: Sequence[Answer[Job]]) -> list[Incident]:
    """Those that can still be had. The report names the others by their IDs."""
    jobs = {part.url: part.value for part in parts if part.value.incidents}
    if not jobs:
        return []

    def of_job(daemon: RemoteDaemon) -> list[Incident]:
        job = jobs[daemon.url]
        until = job.ended_at and job.ended_at + _INCIDENT_LAG_SECONDS
        found = daemon.incidents({"since": job.started_at, "until": until, "limit": _MOST_INCIDENTS})
        return [each for each in found if each.id in job.incidents]

    found = survey([daemon for daemon in daemons if daemon.url in jobs], of_job, lambda _: None)
    return sorted((each.value for each in all_records(found)), key=lambda each: -each.time)
