"""The lines of `gpumemd jobs`."""

import time
from collections.abc import Iterator, Sequence

from gpumemd.accounting.job_wording import JOB_STATES
from gpumemd.cli.text import SIMULATED, job_label, local_time, or_dash, percent_or_dash
from gpumemd.cli.views.layout import (
    Cells,
    Column,
    StyledLine,
    duration_cell,
    is_narrow,
    paragraph,
    size_cell,
    styled,
    table_of,
)
from gpumemd.cli.views.nodes import Answer
from gpumemd.cli.views.whole_job import state_of
from gpumemd.model import Job

_STYLES = {"good": "green", "plain": "", "warn": "yellow", "bad": "red"}
_COLUMNS = {
    "node": Column("NODE", is_text=True),
    "id": Column("ID"),  # Not text, which may be cut.
    "job": Column("JOB", is_text=True),
    "name": Column("PROGRAM", is_text=True, expendable=3),
    "user": Column("USER", is_text=True),
    "state": Column("STATE", is_text=True),
    "started": Column("STARTED", is_text=True, expendable=6),
    "time": Column("TIME", expendable=2),
    "gpus": Column("GPUS", expendable=4),
    "peak": Column("GPU PEAK"),
    "busy": Column("BUSY", expendable=1),
    "host": Column("HOST PEAK", expendable=5),
    "hours": Column("GPU-HOURS", expendable=8),
    "incidents": Column("INCIDENTS", expendable=7),
}


def state_cell(job: Job) -> StyledLine:
    name, look = JOB_STATES[state_of(job)]
    return styled(name, _STYLES[look])


def hours(count: float) -> str:
    return f"{count:,.{3 if count < 1 else 1}f}"


def job_list(records: Sequence[Answer[Job]], with_nodes: bool, width: int) -> Iterator[StyledLine]:
    if any(each.value.simulated for each in records):
        yield from paragraph(SIMULATED, width, "bold magenta")
    rows = (
        _cells(each.value, width) | ({"node": styled(each.node)} if with_nodes else {}) for each in records
    )
    yield from table_of(_COLUMNS, rows, width)


def _cells(job: Job, width: int) -> Cells:
    label = job_label(job.owner, is_narrow(width))
    return {
        "id": styled(job.id, "dim"),
        "job": styled(or_dash(label or job.name), "bold"),
        "name": styled(or_dash(job.name)) if label else [],
        "user": styled(or_dash(job.owner.user)),
        "state": state_cell(job),
        "started": styled(local_time(job.started_at, "%Y-%m-%d %H:%M")),
        "time": duration_cell(max((job.ended_at or time.time()) - job.started_at, 0), width),
        "gpus": styled(str(len(job.gpus))),
        "peak": size_cell(job.peak_gpu_bytes, width),
        "busy": styled(percent_or_dash(job.mean_utilization_ratio)),
        "host": size_cell(job.peak_host_bytes, width),
        "hours": styled(hours(job.gpu_hours)),
        "incidents": styled(str(len(job.incidents))) if job.incidents else [],
    }
