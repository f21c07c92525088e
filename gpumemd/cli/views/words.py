"""Wording that both commands use."""

from gpumemd.model import Owner

SIMULATED = "SIMULATED: these figures are made up."
STORE_DOWN = "The store is down: new incidents are in memory only, and older ones may be missing."


def or_dash(value: str | int | None) -> str:
    return "-" if value is None else str(value)


def owner_or_dash(owner: Owner | None) -> str:
    return "-" if owner in (None, Owner()) else str(owner)
