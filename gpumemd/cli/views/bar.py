"""A GPU's ledger as a bar. Each part has its own character, so the bar reads without colour too."""

from gpumemd.cli.views.layout import StyledLine, styled
from gpumemd.model import GpuMemory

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


def legend() -> StyledLine:
    return [part for name, look in _LOOKS.items() for part in styled(*look) + styled(f" {name}  ", "dim")]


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

    def cell_at(size: int) -> int:
        return min(round(size / scale * cells), cells)

    names: list[str] = []
    end = 0
    for name, size in parts.items():
        end += size
        names += [name] * (cell_at(end) - len(names))
    looks = [_LOOKS[name] for name in names] + [_UNKNOWN] * (cells - len(names))
    peak = cell_at(parts["driver"] + (memory.peak_bytes or 0))
    if peak > cell_at(end - parts["free"]):
        looks[peak - 1] = _LOOKS["peak"]
    return [segment for look in looks for segment in styled(*look)]
