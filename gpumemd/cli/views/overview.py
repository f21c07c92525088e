"""The lines of `gpumemd top`."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gpumemd.accounting.rows import PoolRow, ProcessRow, ViewSnapshot, mig_places
from gpumemd.accounting.wording import STORE_DOWN
from gpumemd.cli.text import SIMULATED, or_dash, owner_or_dash, size_or_dash
from gpumemd.cli.views.bar import bar, legend
from gpumemd.cli.views.layout import Column, StyledLine, paragraph, styled, table
from gpumemd.model import Gpu, GpuMemory

SizeCells = Callable[..., list[StyledLine]]

_WIDE = 120
_GRACE_SECONDS = 2
_GPU_COLUMNS = [
    Column("GPU"),
    Column("NAME", is_text=True, expendable=1),
    Column(""),
    *map(Column, ("USED", "FREE", "PEAK", "CAPACITY")),
    Column("UNATTRIBUTED", expendable=2),
    Column("DRIVER", expendable=3),
    Column("BUSY"),
]
_PROCESS_COLUMNS = [
    Column("GPU"),
    Column("PID"),
    Column("PROCESS", is_text=True),
    Column("OWNER", is_text=True),
    *map(Column, ("MEMORY", "LIVE", "CACHED", "OUTSIDE", "PEAK")),
    Column("HOST RSS", expendable=2),
    Column("BUSY", expendable=1),
]


class Overview(NamedTuple):
    """The first line of `processes` is its heading."""

    status: list[StyledLine]
    gpus: list[StyledLine]
    processes: list[StyledLine]


def overview(snapshot: ViewSnapshot, width: int) -> Overview:
    def sizes(*values: int | None, style: str = "") -> list[StyledLine]:
        texts = [size_or_dash(value) for value in values]
        if width < _WIDE:  # "58.6G" leaves room for the owner.
            texts = [text.replace(" ", "").removesuffix("iB") for text in texts]
        return [styled(text, style) for text in texts]

    return Overview(
        list(_status(snapshot, width)),
        list(_gpus(snapshot, width, sizes)),
        _processes(snapshot, width, sizes),
    )


def _status(snapshot: ViewSnapshot, width: int) -> Iterator[StyledLine]:
    host = snapshot.host
    facts = (
        time.strftime("%H:%M:%S", time.localtime(snapshot.time)),
        f"host {size_or_dash(host.available_bytes)} of {size_or_dash(host.capacity_bytes)} available",
        f"peaks of the last {snapshot.peak_window_seconds:g} s",
    )
    yield styled("gpumemd", "bold") + styled("  " + "  ".join(facts), "dim")
    if snapshot.simulated:
        yield from paragraph(SIMULATED, width, "bold magenta")
    age = None if snapshot.sampled_at is None else snapshot.time - snapshot.sampled_at
    if snapshot.note:
        yield from paragraph(f"NVML is down: {snapshot.note}", width, "bold red")
    elif age is None:
        yield from paragraph("The first sample is still being taken.", width, "yellow")
    elif age > snapshot.interval_seconds + _GRACE_SECONDS:
        yield from paragraph(f"STALE: the last sample is {age:.0f} s old.", width, "bold yellow")
    elif not snapshot.gpus:
        yield from paragraph("The driver lists no GPU.", width, "yellow")
    if not snapshot.store_up:
        yield from paragraph(STORE_DOWN, width, "yellow")
    yield []


def _percent(ratio: float | None) -> StyledLine:
    return styled("-" if ratio is None else f"{ratio:.0%}")


def _gpus(snapshot: ViewSnapshot, width: int, sizes: SizeCells) -> Iterator[StyledLine]:
    if not snapshot.gpus:
        return
    bar_cells = min(max(width // 3, 10), 40)

    def cells(
        index: str, name: str, memory: GpuMemory, scale: int | None, busy: float | None
    ) -> list[StyledLine]:
        figures = memory.used_bytes, memory.free_bytes, memory.peak_bytes, memory.capacity_bytes
        return [
            styled(index, "bold"),
            styled(name),
            bar(memory, scale, bar_cells) if scale else [],
            *sizes(*figures, memory.unattributed_bytes, memory.driver_reserved_bytes),
            _percent(busy),
        ]

    rows, places = [], mig_places(snapshot.gpus)
    for gpu in snapshot.gpus:
        scale = snapshot.host.capacity_bytes if gpu.unified else gpu.memory.capacity_bytes
        rows.append(cells(str(gpu.gpu), gpu.name or "-", gpu.memory, scale, gpu.sensors.utilization_ratio))
        for instance in gpu.mig:
            memory = GpuMemory(instance.capacity_bytes, instance.used_bytes, other_bytes=instance.used_bytes)
            rows.append(cells(places[instance.uuid], instance.uuid[:12], memory, memory.capacity_bytes, None))
    yield from table(_GPU_COLUMNS, rows, width)
    yield styled(" " * 5) + legend()
    for gpu in snapshot.gpus:
        yield from _remarks(gpu, (snapshot.caught_oom_events or {}).get(gpu.gpu, 0), width)
    yield []


def _remarks(gpu: Gpu, caught: int, width: int) -> Iterator[StyledLine]:
    if not gpu.up:
        yield from paragraph(f"GPU {gpu.gpu} is down: {gpu.note}", width, "bold red")
    elif gpu.note:
        yield from paragraph(f"GPU {gpu.gpu}: {gpu.note}", width, "yellow")
    if gpu.unified:
        yield from paragraph(f"GPU {gpu.gpu} shares the host's memory, which its bar spans.", width, "dim")
    counts = {"failed allocation": gpu.oom_events - caught, "Xid error": gpu.xid_events}
    if events := [_counted(count, name) for name, count in counts.items() if count]:
        yield from paragraph(
            f"GPU {gpu.gpu} had {' and '.join(events)}; see `gpumemd incidents`.", width, "red"
        )
    if caught:
        text = f"On GPU {gpu.gpu}, jobs caught {_counted(caught, 'failed allocation')} and went on."
        yield from paragraph(text, width, "dim")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"


def _processes(snapshot: ViewSnapshot, width: int, sizes: SizeCells) -> list[StyledLine]:
    rows = []
    for row in snapshot.rows or ():
        rows.append(_process_cells(row, sizes))
        rows += [_pool_cells(row, pool, sizes) for pool in row.pools]
    if rows:
        return [*table(_PROCESS_COLUMNS, rows, width), *_problems(snapshot.rows or (), width)]
    is_known = snapshot.nvml_up and not any(gpu.note for gpu in snapshot.gpus)
    return [styled("No process is on a GPU." if is_known else "No process is known.", "dim")]


def _problems(rows: Iterable[ProcessRow], width: int) -> Iterator[StyledLine]:
    """Below the table, since a cell would cut them. A client can have several rows."""
    for name, pid, problem in dict.fromkeys(
        (row.name, row.pid, each) for row in rows for each in row.problems
    ):
        who = f"{or_dash(name)} (PID {pid})" if pid else or_dash(name)
        yield from paragraph(f"{who} reports a problem: {problem}", width, "yellow")


def _process_cells(row: ProcessRow, sizes: SizeCells) -> list[StyledLine]:
    ledger = row.memory_bytes, row.live_bytes, row.cached_bytes, row.outside_bytes
    return [
        styled(row.place or ("?" if row.uuid else "-")),
        styled(or_dash(row.pid)),
        styled(or_dash(row.name), "bold") + styled(f" {row.detail}" if row.detail else "", "dim"),
        styled(owner_or_dash(row.owner)),
        *sizes(*ledger, row.peak_bytes, row.host_rss_bytes),
        _percent(row.utilization_ratio),
    ]


def _pool_cells(row: ProcessRow, pool: PoolRow, sizes: SizeCells) -> list[StyledLine]:
    name, unseen_gpu = styled(f"└ {pool.name}", "dim"), styled("" if row.place else f"on {row.uuid}", "dim")
    *ledger, peak = sizes(pool.memory_bytes, pool.live_bytes, pool.cached_bytes, pool.peak_bytes, style="dim")
    return [[], [], name, unseen_gpu, *ledger, [], peak, [], []]
