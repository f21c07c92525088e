"""The lines of `gpumemd top`."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpumemd.cli.text import size_or_dash
from gpumemd.cli.views.bar import bar, legend
from gpumemd.cli.views.layout import Column, Line, paragraph, styled, table
from gpumemd.cli.views.rows import Row, rows_of
from gpumemd.cli.views.words import SIMULATED, STORE_DOWN, or_dash, owner_or_dash
from gpumemd.model import Gpu, GpuMemory, Pool, Snapshot

Sizes = Callable[..., list[Line]]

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

    status: list[Line]
    gpus: list[Line]
    processes: list[Line]


def overview(snapshot: Snapshot, width: int) -> Overview:
    def sizes(*values: int | None, style: str = "") -> list[Line]:
        texts = [size_or_dash(value) for value in values]
        if width < _WIDE:  # "58.6G" leaves room for the owner.
            texts = [text.replace(" ", "").removesuffix("iB") for text in texts]
        return [styled(text, style) for text in texts]

    return Overview(
        list(_status(snapshot, width)),
        list(_gpus(snapshot, width, sizes)),
        _processes(snapshot, width, sizes),
    )


def _status(snapshot: Snapshot, width: int) -> Iterator[Line]:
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


def _percent(ratio: float | None) -> Line:
    return styled("-" if ratio is None else f"{ratio:.0%}")


def _mig_places(snapshot: Snapshot) -> dict[str | None, str]:
    """By UUID: "2:0" is the first instance of GPU 2."""
    return {each.uuid: f"{gpu.gpu}:{i}" for gpu in snapshot.gpus for i, each in enumerate(gpu.mig)}


def _gpus(snapshot: Snapshot, width: int, sizes: Sizes) -> Iterator[Line]:
    if not snapshot.gpus:
        return
    bar_cells = min(max(width // 3, 10), 40)

    def cells(index: str, name: str, memory: GpuMemory, scale: int | None, busy: float | None) -> list[Line]:
        figures = memory.used_bytes, memory.free_bytes, memory.peak_bytes, memory.capacity_bytes
        return [
            styled(index, "bold"),
            styled(name),
            bar(memory, scale, bar_cells) if scale else [],
            *sizes(*figures, memory.unattributed_bytes, memory.driver_reserved_bytes),
            _percent(busy),
        ]

    rows, mig_places = [], _mig_places(snapshot)
    for gpu in snapshot.gpus:
        scale = snapshot.host.capacity_bytes if gpu.unified else gpu.memory.capacity_bytes
        rows.append(cells(str(gpu.gpu), gpu.name or "-", gpu.memory, scale, gpu.sensors.utilization_ratio))
        for instance in gpu.mig:
            memory = GpuMemory(instance.capacity_bytes, instance.used_bytes)
            rows.append(
                cells(mig_places[instance.uuid], instance.uuid[:12], memory, memory.capacity_bytes, None)
            )
    yield from table(_GPU_COLUMNS, rows, width)
    yield styled(" " * 5) + legend()
    for gpu in snapshot.gpus:
        yield from _remarks(gpu, width)
    yield []


def _remarks(gpu: Gpu, width: int) -> Iterator[Line]:
    if not gpu.up:
        yield from paragraph(f"GPU {gpu.gpu} is down: {gpu.note}", width, "bold red")
    elif gpu.note:
        yield from paragraph(f"GPU {gpu.gpu}: {gpu.note}", width, "yellow")
    if gpu.unified:
        yield from paragraph(f"GPU {gpu.gpu} shares the host's memory, which its bar spans.", width, "dim")
    counts = {"failed allocation": gpu.oom_events, "Xid error": gpu.xid_events}
    if events := [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]:
        yield from paragraph(
            f"GPU {gpu.gpu} had {' and '.join(events)}; see `gpumemd incidents`.", width, "red"
        )


def _processes(snapshot: Snapshot, width: int, sizes: Sizes) -> list[Line]:
    rows, mig_places = [], _mig_places(snapshot)
    for row in rows_of(snapshot):
        place = str(row.gpu) if row.gpu is not None else "?" if row.uuid else "host"
        rows.append([styled(mig_places.get(row.uuid, place)), *_process_cells(row, sizes)])
        rows += [_pool_cells(pool, sizes) for pool in row.pools]
    if rows:
        return table(_PROCESS_COLUMNS, rows, width)
    is_known = snapshot.nvml_up and not any(gpu.note for gpu in snapshot.gpus)
    return [styled("No process is on a GPU." if is_known else "No process is known.", "dim")]


def _process_cells(row: Row, sizes: Sizes) -> list[Line]:
    return [
        styled(or_dash(row.pid)),
        styled(or_dash(row.name), "bold"),
        styled(owner_or_dash(row.owner)),
        *sizes(row.memory, row.live, row.cached, row.outside, row.peak, row.host_rss),
        _percent(row.utilization),
    ]


def _pool_cells(pool: Pool, sizes: Sizes) -> list[Line]:
    name = f"└ {pool.name}" + (f" in {pool.within}" if pool.within else "")
    unseen_gpu = f"on {pool.uuid}" if pool.uuid and pool.gpu is None else ""
    reserved, live, cached, peak = sizes(
        pool.reserved_bytes,
        pool.used_bytes,
        pool.reserved_bytes - pool.used_bytes,
        pool.used_peak_bytes,
        style="dim",
    )
    return [[], [], styled(name, "dim"), styled(unseen_gpu, "dim"), reserved, live, cached, [], peak, [], []]
