"""The query parameters that narrow a collection."""

import time
from dataclasses import fields, replace
from datetime import datetime
from typing import Annotated

from fastapi import Depends, Query, Request

from gpumemd.errors import Refusal
from gpumemd.model import Owner
from gpumemd.quantities import parse_duration
from gpumemd.selection import Selection

_TIME = "Unix seconds, an ISO 8601 time (the daemon's zone if it has none), or an age such as `2h`."


_NAMES = {"seconds", "pools", *(field.name for field in (*fields(Selection), *fields(Owner)))} - {
    "owner",
    "uuid",
}


async def no_unknown_filters(request: Request) -> None:
    """A mistyped filter would otherwise give everybody's records as if they were the wanted ones."""
    for name in request.query_params.keys() - _NAMES:
        raise Refusal(422, f"there is no filter {name!r}; there are {', '.join(sorted(_NAMES))}")


async def by_gpu(
    request: Request,
    gpu: Annotated[str | None, Query(description="A GPU's index or UUID.", max_length=100)] = None,
) -> Selection:
    if gpu is None or gpu.strip().isdecimal():
        return Selection(gpu=None if gpu is None else int(gpu))
    if found := request.app.state.daemon.node.find_gpu(gpu):
        return Selection(gpu=found.index)
    raise Refusal(404, f"gpu: no GPU has the index or UUID {gpu!r}")


ByGpu = Annotated[Selection, Depends(by_gpu)]


async def by_owner(
    selection: ByGpu,
    pid: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    user: str | None = None,
    namespace: str | None = None,
    pod: str | None = None,
    container: str | None = None,
    container_id: Annotated[str | None, Query(description="The ID, or its start.")] = None,
    slurm_job: str | None = None,
) -> Selection:
    owner = Owner(user, container_id and container_id.lower(), namespace, pod, container, slurm_job)
    return replace(selection, pid=pid, owner=owner)


ByOwner = Annotated[Selection, Depends(by_owner)]


async def by_time(
    selection: ByOwner,
    since: Annotated[str | None, Query(description=_TIME)] = None,
    until: Annotated[str | None, Query(description=_TIME)] = None,
    limit: Annotated[int, Query(ge=1, le=10_000, description="The newest come first.")] = 1000,
) -> Selection:
    return replace(selection, since=_moment("since", since), until=_moment("until", until), limit=limit)


ByTime = Annotated[Selection, Depends(by_time)]


def _moment(name: str, text: str | None) -> float | None:
    if text is None:
        return None
    text = text.strip()
    try:
        if text.replace(".", "", 1).isdecimal():
            return float(text)
        if "-" not in text:
            return time.time() - parse_duration(text)
        # An unescaped "+" in a query arrives as a space.
        stamp = text[:11] + text[11:].replace(" ", "+").upper().replace("Z", "+00:00")
        return datetime.fromisoformat(stamp).timestamp()
    except (ValueError, OverflowError):
        raise Refusal(422, f"{name}: {text!r} is not a time. Give {_TIME}") from None
