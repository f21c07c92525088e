"""Sizes, durations and counts as people read them."""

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


def format_duration(seconds: float) -> str:
    """Return a span in its two largest units: "45 s", "3 min 20 s", "2 h 5 min"."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (rest, "s")]
    while len(parts) > 1 and not parts[0][0]:
        del parts[0]
    return " ".join(f"{count} {unit}" for count, unit in parts[:2] if count) or "0 s"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{plural * (count != 1)}"
