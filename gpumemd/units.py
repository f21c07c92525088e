"""Binary units of memory."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def format_bytes(n: int) -> str:
    """Return `n` in the largest unit that it fills: "512 B", "1.5 GiB"."""
    if abs(n) < KIB:
        return f"{n} B"
    size = float(n)
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        size /= KIB
        if round(abs(size), 1) < KIB:
            return f"{size:.1f} {unit}"
    return f"{size / KIB:.1f} PiB"
