"""Text for terminals."""

import time

from gpumemd.model import Owner
from gpumemd.units import format_bytes

SIMULATED = "SIMULATED: these figures are made up."


def printable(text: str) -> str:
    """Users choose the names of processes, clients and pools, so control characters are spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size_or_dash(size: int | None) -> str:
    return "-" if size is None else format_bytes(size)


def or_dash(value: str | int | None) -> str:
    return "-" if value is None else str(value)


def owner_or_dash(owner: Owner | None) -> str:
    return "-" if owner in (None, Owner()) else str(owner)


def percent_or_dash(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"


def local_time(moment: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(moment))


def job_label(owner: Owner, is_short: bool) -> str | None:
    """The pod, Slurm job or container. The short form is what `gpumemd jobs` takes."""
    if is_short:
        return owner.pod or owner.slurm_job
    return str(owner) if owner.pod or owner.slurm_job or owner.container_id else None
