"""The table of a node's GPUs in `gpumemd top`, and the remarks on them."""

from collections.abc import Iterator

from gpumemd.accounting.rows import ViewSnapshot, mig_places
from gpumemd.cli.text import percent_or_dash, size_or_dash
from gpumemd.cli.views.bar import bar
from gpumemd.cli.views.layout import Column, StyledLine, paragraph, size_cell, styled, table
from gpumemd.cli.views.process_table import process_name
from gpumemd.snapshot import Gpu, GpuMemory
from gpumemd.units import counted, format_duration

_COLUMNS = [
    Column("GPU"),
    Column("NAME", is_text=True, expendable=1),
    Column(""),
    *map(Column, ("USED", "FREE", "PEAK", "CAPACITY")),
    Column("UNATTRIBUTED", expendable=2),
    Column("DRIVER", expendable=3),
    Column("BUSY"),
]


def gpu_table(snapshot: ViewSnapshot, width: int) -> list[StyledLine]:
    bar_cells = min(max(width // 3, 10), 40)

    def cells(
        index: str, name: str, memory: GpuMemory, scale: int | None, busy: float | None
    ) -> list[StyledLine]:
        figures = memory.used_bytes, memory.free_bytes, memory.peak_bytes, memory.capacity_bytes
        rest = memory.unattributed_bytes, memory.driver_reserved_bytes
        return [
            styled(index, "bold"),
            styled(name),
            bar(memory, scale, bar_cells) if scale else [],
            *(size_cell(size, width) for size in (*figures, *rest)),
            styled(percent_or_dash(busy)),
        ]

    rows, places = [], mig_places(snapshot.gpus)
    for gpu in snapshot.gpus:
        scale = snapshot.host.capacity_bytes if gpu.unified else gpu.memory.capacity_bytes
        rows.append(cells(str(gpu.gpu), gpu.name or "-", gpu.memory, scale, gpu.sensors.utilization_ratio))
        for instance in gpu.mig:
            memory = GpuMemory(instance.capacity_bytes, instance.used_bytes, other_bytes=instance.used_bytes)
            rows.append(cells(places[instance.uuid], instance.uuid[:12], memory, memory.capacity_bytes, None))
    return table(_COLUMNS, rows, width) if rows else []


def gpu_remarks(snapshot: ViewSnapshot, width: int) -> Iterator[StyledLine]:
    for gpu in snapshot.gpus:
        for text, style in _remarks(snapshot, gpu):
            yield from paragraph(text, width, style)


def _remarks(snapshot: ViewSnapshot, gpu: Gpu) -> Iterator[tuple[str, str]]:
    if not gpu.up:
        yield f"GPU {gpu.gpu} is down: {gpu.note}", "bold red"
    elif gpu.note:
        yield f"GPU {gpu.gpu}: {gpu.note}", "yellow"
    if gpu.unified:
        yield f"GPU {gpu.gpu} shares the host's memory, which its bar spans.", "dim"
    if row := (snapshot.filling or {}).get(gpu.gpu):
        full = f"GPU {row.place} is full in {format_duration(row.seconds_until_full or 0)}"
        yield f"{full}: {process_name(row)} grows {size_or_dash(row.growth_bytes_per_minute)}/min.", "yellow"
    caught = (snapshot.caught_oom_events or {}).get(gpu.gpu, 0)
    counts = {"failed allocation": gpu.oom_events - caught, "Xid error": gpu.xid_events}
    if events := [counted(count, name) for name, count in counts.items() if count]:
        yield f"GPU {gpu.gpu} had {' and '.join(events)}; see `gpumemd incidents`.", "red"
    if caught:
        yield f"On GPU {gpu.gpu}, jobs caught {counted(caught, 'failed allocation')} and went on.", "dim"
