"""Text for terminals."""

from gpumemd.units import format_bytes


def printable(text: str) -> str:
    """Users choose the names of processes, clients and pools, so control characters are spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size_or_dash(size: int | None) -> str:
    return "-" if size is None else format_bytes(size)
