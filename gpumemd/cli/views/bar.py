"""A GPU's ledger as a bar. Each part has its own character, so the bar reads without colour too."""

from gpumemd.cli.views.layout import StyledLine, styled
from gpumemd.snapshot import GpuMemory

_LOOKS = {
    "driver": ("▪", "bright_black"),
    "live": ("█", "green"),
    "cached": ("▒", "green"),
    "other": ("▓", "blue"),
    "unattributed": ("░", "yellow"),
    "free": ("·", "bright_black"),
    "peak": ("┃", "bold red"),
}
_UNKNOWN = ("-", "bright_black")


def legend(*names: str) -> StyledLine:
    """Of these parts, or of all."""
    return [part for name in names or _LOOKS for part in styled(*_LOOKS[name]) + styled(f" {name}  ", "dim")]


def bar(memory: GpuMemory, scale: int, cells: int) -> StyledLine:
    """`scale` bytes fill it."""
    parts = {
        "driver": memory.driver_reserved_bytes or 0,
        "live": memory.pool_used_bytes or 0,
        "cached": memory.pool_cached_bytes or 0,
        "other": memory.other_bytes or 0,
        "unattributed": memory.unattributed_bytes or 0,
        "free": memory.free_bytes or 0,
    }
    return bar_of(parts, scale, cells, peak=parts["driver"] + (memory.peak_bytes or 0))


def bar_of(parts: dict[str, int], scale: int, cells: int, peak: int = 0) -> StyledLine:
    """The parts in their order, of which the last is "free". A peak is marked if it lies in that one."""

    def cell_at(size: int) -> int:
        return min(round(size / scale * cells), cells)

    names: list[str] = []
    end = 0
    for name, size in parts.items():
        end += size
        names += [name] * (cell_at(end) - len(names))
    looks = [_LOOKS[name] for name in names] + [_UNKNOWN] * (cells - len(names))
    if cell_at(peak) > cell_at(end - parts["free"]):
        looks[cell_at(peak) - 1] = _LOOKS["peak"]
    return [segment for look in looks for segment in styled(*look)]
