"""The lines of `gpumemd jobs ID`."""

import itertools
import time
from collections.abc import Iterator, Sequence

from gpumemd.accounting.job_wording import HOST_MEASURES
from gpumemd.cli.text import SIMULATED, job_label, local_time, or_dash, percent_or_dash, size_or_dash
from gpumemd.cli.views.bar import bar_of, legend
from gpumemd.cli.views.incident_text import listing
from gpumemd.cli.views.job_list import hours, state_cell
from gpumemd.cli.views.layout import (
    Cells,
    Column,
    StyledLine,
    duration_cell,
    paragraph,
    size_cell,
    styled,
    table_of,
)
from gpumemd.cli.views.nodes import Answer
from gpumemd.cli.views.whole_job import WholeJob
from gpumemd.model import Incident, Job, JobGpu, JobProcess
from gpumemd.units import counted, format_duration

_MOST_PROCESSES = 16
_MOST_INCIDENTS = 5
_LABEL = 11
_NODE = Column("NODE", is_text=True)
_NODE_COLUMNS = {
    "node": _NODE,
    "id": Column("ID", expendable=1),
    "state": Column("STATE", is_text=True),
    "peak": Column("GPU PEAK"),
    "host": Column("HOST PEAK"),
    "limit": Column("HOST LIMIT"),
    "unwatched": Column("UNWATCHED", expendable=2),
}
_GPU_COLUMNS = {
    "node": _NODE,
    "gpu": Column("GPU"),
    "mig": Column("MIG", is_text=True),
    "bar": Column("", expendable=1),
    "needed": Column("NEEDED"),
    "live": Column("LIVE PEAK"),
    "peak": Column("PEAK"),
    "capacity": Column("CAPACITY"),
    "busy": Column("BUSY"),
    "idle": Column("IDLE"),
}
_PROCESS_COLUMNS = {
    "node": _NODE,
    "pid": Column("PID"),
    "name": Column("PROCESS", is_text=True),
    "rank": Column("RANK"),
    "peak": Column("GPU PEAK"),
    "state": Column("STATE", is_text=True),
}


def job_report(whole: WholeJob, incidents: Sequence[Incident], width: int) -> Iterator[StyledLine]:
    """`incidents` has the newest first."""
    blocks = [
        _title(whole, width),
        _summaries(whole, width),
        _facts(whole, width),
        _nodes(whole, width),
        _gpus(whole, width),
        _processes(whole, width),
        _incidents(whole, incidents, width),
    ]
    first, *others = filter(None, map(list, blocks))
    yield from first
    for block in others:
        yield from ([], *block)


def _is_spread(whole: WholeJob) -> bool:
    return len(whole.parts) > 1


def _node_cell(whole: WholeJob, part: Answer[Job]) -> Cells:
    return {"node": styled(part.node)} if _is_spread(whole) else {}


def _title(whole: WholeJob, width: int) -> Iterator[StyledLine]:
    names = filter(None, [job_label(whole.owner, is_short=False), whole.name])
    status = whole.telling.exit_status
    yield (
        styled("  ".join([*names, ""]), "bold")
        + state_cell(whole.telling)
        + styled(f" (exit status {status})" if status else "")
    )
    if any(job.simulated for job in whole.records):
        yield from paragraph(SIMULATED, width, "bold magenta")
    if whole.unanswered:
        nodes = ", ".join(each.node for each in whole.unanswered)
        yield from paragraph(f"No answer from {nodes}: what ran there is missing here.", width, "bold yellow")


def _summaries(whole: WholeJob, width: int) -> Iterator[StyledLine]:
    nodes_by_summary: dict[str, list[str]] = {}
    for part in whole.parts:
        nodes_by_summary.setdefault(part.value.summary, []).append(part.node)
    for summary, nodes in nodes_by_summary.items():
        where = f"{', '.join(nodes)}: " if _is_spread(whole) and summary else ""
        yield from paragraph(where + summary, width, "bold")


def _facts(whole: WholeJob, width: int) -> Iterator[StyledLine]:
    ranks = f", rank{'s' * (len(whole.ranks) > 1)} {_ranges(whole.ranks)}" if whole.ranks else ""
    took = format_duration(max((whole.ended_at or time.time()) - whole.started_at, 0))
    facts = {
        "User": or_dash(whole.owner.user),
        "Container": whole.owner.container,
        "Started": _zoned(whole.started_at) + ("" if whole.ended_at else f", {took} ago"),
        "Ended": f"{_zoned(whole.ended_at)}, after {took}" if whole.ended_at else None,
        "Processes": f"{whole.process_count} on GPUs{ranks}",
        "Usage": f"{hours(whole.gpu_hours)} GPU-hours, {hours(whole.gib_hours)} GiB-hours",
    } | ({} if _is_spread(whole) else _facts_of_node(whole.parts[0]))
    for label, fact in facts.items():
        for number, line in enumerate(paragraph(fact or "", width - _LABEL)):
            yield styled(("" if number else label).ljust(_LABEL), "dim") + line


def _facts_of_node(part: Answer[Job]) -> dict[str, str | None]:
    job = part.value
    gpus, host = size_or_dash(job.peak_gpu_bytes), size_or_dash(job.peak_host_bytes)
    if job.peak_gpu_bytes and len(job.gpus) > 1:
        gpus += " on all its GPUs at once"
    if job.host_limit_bytes:
        host += f" of a limit of {size_or_dash(job.host_limit_bytes)}"
    if job.host_measure:
        host += f" ({HOST_MEASURES[job.host_measure]})"
    return {
        "GPU peak": gpus,
        "Host peak": host,
        "Unwatched": format_duration(job.unwatched_seconds) if job.unwatched_seconds else None,
        "Record": f"{job.id} on {part.node}",
    }


def _zoned(moment: float) -> str:
    return local_time(moment, "%Y-%m-%d %H:%M:%S %Z")


def _ranges(numbers: Sequence[int]) -> str:
    """0-3, 8."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends)


def _nodes(whole: WholeJob, width: int) -> list[StyledLine]:
    def cells(node: str, job: Job) -> Cells:
        return {
            "node": styled(node),
            "id": styled(job.id, "dim"),
            "state": state_cell(job),
            "peak": size_cell(job.peak_gpu_bytes, width),
            "host": size_cell(job.peak_host_bytes, width),
            "limit": size_cell(job.host_limit_bytes, width),
            "unwatched": duration_cell(job.unwatched_seconds, width) if job.unwatched_seconds else [],
        }

    rows = (cells(part.node, part.value) for part in whole.parts)
    return table_of(_NODE_COLUMNS, rows, width) if _is_spread(whole) else []


def _gpus(whole: WholeJob, width: int) -> list[StyledLine]:
    rows = [
        _node_cell(whole, part) | _gpu_cells(gpu, width) for part in whole.parts for gpu in part.value.gpus
    ]
    if not rows:
        return []
    return [*table_of(_GPU_COLUMNS, rows, width), styled(" " * 5) + legend("live", "other", "cached", "free")]


def _gpu_cells(gpu: JobGpu, width: int) -> Cells:
    return {
        "gpu": styled(str(gpu.gpu), "bold"),
        "mig": styled(gpu.mig_uuid[:12]) if gpu.mig_uuid else [],
        "bar": _need_bar(gpu, min(max(width // 6, 10), 30)),
        "needed": size_cell(gpu.needed_bytes, width, "bold"),
        "live": size_cell(gpu.peak_live_bytes, width),
        "peak": size_cell(gpu.peak_bytes, width),
        "capacity": size_cell(gpu.capacity_bytes, width),
        "busy": styled("unused", "yellow")
        if gpu.used is False
        else styled(percent_or_dash(gpu.mean_utilization_ratio)),
        "idle": duration_cell(gpu.idle_seconds, width),
    }


def _need_bar(gpu: JobGpu, cells: int) -> StyledLine:
    """Its peak against the capacity. What it did not need of that peak was cached."""
    if not gpu.capacity_bytes or gpu.peak_bytes is None:
        return []
    live, needed = gpu.peak_live_bytes or 0, gpu.needed_bytes or 0
    parts = {
        "live": live,
        "other": max(needed - live, 0),
        "cached": gpu.peak_bytes - needed,
        "free": max(gpu.capacity_bytes - gpu.peak_bytes, 0),
    }
    return bar_of(parts, gpu.capacity_bytes, cells)


def _processes(whole: WholeJob, width: int) -> Iterator[StyledLine]:
    """Where there are too many, those that failed and then the largest."""
    if whole.process_count < 2:
        return
    listed = [(part, process) for part in whole.parts for process in part.value.processes]
    telling = sorted(listed, key=lambda pair: (not pair[1].exit_status, -(pair[1].peak_gpu_bytes or 0)))
    shown = sorted(telling[:_MOST_PROCESSES], key=lambda pair: (pair[1].rank or 0, pair[0].node, pair[1].pid))
    rows = (_node_cell(whole, part) | _process_cells(process, width) for part, process in shown)
    yield from table_of(_PROCESS_COLUMNS, rows, width)
    if more := whole.process_count - len(shown):
        yield styled(f"and {more} more", "dim")


def _process_cells(process: JobProcess, width: int) -> Cells:
    ended = "ended" if process.exit_status is None else f"exit status {process.exit_status}"
    return {
        "pid": styled(str(process.pid)),
        "name": styled(or_dash(process.name)),
        "rank": [] if process.rank is None else styled(str(process.rank)),
        "peak": size_cell(process.peak_gpu_bytes, width),
        "state": styled("running" if process.running else ended),
    }


def _incidents(whole: WholeJob, incidents: Sequence[Incident], width: int) -> Iterator[StyledLine]:
    """Where there are too many, those that were not caught come first."""
    shown = sorted(incidents, key=lambda each: each.fatal is False)[:_MOST_INCIDENTS]
    ids = [each for job in whole.records for each in job.incidents]
    if not ids:
        return
    yield styled(counted(len(ids), "incident"), "bold") + styled(
        "  `gpumemd incidents ID` explains each", "dim"
    )
    if shown:
        yield from list(listing(shown, width))[:-1]
    if others := [each for each in ids if each not in {incident.id for incident in shown}]:
        yield from paragraph(f"Not shown: {' '.join(others)}", width, "dim")
