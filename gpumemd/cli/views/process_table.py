"""The table of processes and pools in `gpumemd top`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumemd.accounting.rows import PoolRow, ProcessRow
from gpumemd.cli.text import job_label, or_dash, percent_or_dash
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
from gpumemd.cli.views.orders import SORT_KEYS, RowOrder

_COLUMNS = {
    "node": Column("NODE", is_text=True),
    "gpu": Column("GPU"),
    "pid": Column("PID", expendable=1),
    "name": Column("PROCESS", is_text=True),
    "user": Column("USER", is_text=True),
    "job": Column("JOB", is_text=True, expendable=2),
    "memory": Column("MEMORY"),
    "live": Column("LIVE"),
    "cached": Column("CACHED", expendable=6),
    "outside": Column("OUTSIDE", expendable=7),
    "peak": Column("PEAK", expendable=3),
    "growth": Column("GROWTH/MIN", expendable=4),
    "full": Column("FULL IN", expendable=5),
    "host": Column("HOST RSS", expendable=8),
    "busy": Column("BUSY"),
}


class NodeRow(NamedTuple):
    """It has a `node` only where several are shown."""

    node: str | None
    row: ProcessRow


def process_table(rows: Sequence[NodeRow], order: RowOrder, width: int) -> list[StyledLine]:
    cells = []
    for each in order.sort(rows, lambda each: each.row):
        cells.append(_process_cells(each, width))
        cells += [_pool_cells(each.row, pool, width) for pool in each.row.pools]
    sorted_by = SORT_KEYS[order.by].column
    columns = _COLUMNS | {sorted_by: _COLUMNS[sorted_by]._replace(expendable=0, style="bold underline")}
    return [*table_of(columns, cells, width), *_problems(rows, width)]


def process_name(row: ProcessRow) -> str:
    return f"{or_dash(row.name)} (PID {row.pid})" if row.pid else or_dash(row.name)


def _process_cells(node_row: NodeRow, width: int) -> Cells:
    node, row = node_row
    sizes = {
        "memory": row.memory_bytes,
        "live": row.live_bytes,
        "cached": row.cached_bytes,
        "outside": row.outside_bytes,
        "peak": row.peak_bytes,
        "host": row.host_rss_bytes,
    }
    cells = {
        "node": styled(node) if node else [],
        "gpu": styled(row.place or ("?" if row.uuid else "-")),
        "pid": styled(or_dash(row.pid)),
        "name": styled(or_dash(row.name), "bold") + styled(f" {row.detail}" if row.detail else "", "dim"),
        "user": styled(or_dash(row.owner.user)),
        "job": styled(or_dash(job_label(row.owner, is_narrow(width)) or row.job_id)),
        "busy": _busy_or_idle(row, width),
        **{key: size_cell(size, width) for key, size in sizes.items()},
    }
    if row.growth_bytes_per_minute:
        cells["growth"] = styled("+", "yellow") + size_cell(row.growth_bytes_per_minute, width, "yellow")
        cells["full"] = duration_cell(row.seconds_until_full, width, "yellow")
    return cells


def _busy_or_idle(row: ProcessRow, width: int) -> StyledLine:
    if not row.idle_seconds:
        return styled(percent_or_dash(row.utilization_ratio))
    style = "yellow" if row.long_idle else ""
    return styled("idle ", style) + duration_cell(row.idle_seconds, width, style)


def _pool_cells(row: ProcessRow, pool: PoolRow, width: int) -> Cells:
    sizes = {
        "memory": pool.memory_bytes,
        "live": pool.live_bytes,
        "cached": pool.cached_bytes,
        "peak": pool.peak_bytes,
    }
    return {
        "name": styled(f"└ {pool.name}", "dim"),
        "job": [] if row.place else styled(f"on {row.uuid}", "dim"),
        **{key: size_cell(size, width, "dim") for key, size in sizes.items()},
    }


def _problems(rows: Iterable[NodeRow], width: int) -> Iterator[StyledLine]:
    """Below the table, since a cell would cut them. A client can have several rows."""
    sentences = (
        f"{process_name(row)}{f' on {node}' if node else ''} reports a problem: {problem}"
        for node, row in rows
        for problem in row.problems
    )
    for sentence in dict.fromkeys(sentences):
        yield from paragraph(sentence, width, "yellow")
