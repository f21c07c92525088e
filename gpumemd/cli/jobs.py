"""`gpumemd jobs`: what each job needed."""

from typing import Any

import click

from gpumemd.cli.options import duration
from gpumemd.cli.views.options import RECORD_ID, record_filters, view_options


@click.command()
@click.argument("job", metavar="[ID]", type=RECORD_ID, required=False)
@click.option("--running/--ended", default=None, help="Only jobs that run now, or only those that ended.")
@record_filters
@click.option(
    "--wait",
    type=duration("1s", "30d", may_be_off=True),
    help="With an ID: first wait up to this long for the job to end.",
)
@view_options
def jobs(
    job: str | None,
    limit: int,
    wait: float | None,
    as_json: bool,
    url: tuple[str, ...],
    token_file: str | None,
    **filters: Any,
) -> None:
    """List jobs, or report what one needed.

    ID is a Slurm job's number, a pod's name, or an ID from the list.
    """
    # Imported here, so that `gpumemd --help` need not wait for rich.
    from gpumemd.cli.views.job_output import print_job, print_jobs
    from gpumemd.cli.views.nodes import daemons_at

    if job is not None:
        print_job(daemons_at(url, token_file), job, filters, wait or 0, as_json)
    elif wait is not None:
        raise click.UsageError("--wait needs a job's ID")
    else:
        print_jobs(daemons_at(url, token_file), filters, limit, as_json)
