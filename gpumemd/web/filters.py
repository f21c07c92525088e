"""The query parameters that narrow a collection."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.dependencies.models import Dependant

from gpumemd.errors import Refusal
from gpumemd.model import Owner
from gpumemd.protocol import uuid_key
from gpumemd.selection import Selection, uuids_within
from gpumemd.snapshot import Snapshot
from gpumemd.web.moments import parse_moment

_TIME = "Unix seconds, an ISO 8601 date or time (the daemon's zone if it has none), or an age such as `2h`."
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _filters_of(route: Dependant) -> Iterator[str]:
    for dependency in route.dependencies:
        yield from _filters_of(dependency)
    yield from (parameter.alias for parameter in route.query_params)


async def only_supported_filters(request: Request) -> None:
    """A filter that was ignored would give everybody's records as if they were the wanted ones."""
    supported = list(_filters_of(request.scope["route"].dependant))
    for name in request.query_params:
        if name not in supported:
            choice = f"it has {', '.join(supported)}" if supported else "it has none"
            raise Refusal(422, f"this route has no filter {name!r}; {choice}")
        if len(request.query_params.getlist(name)) > 1:
            raise Refusal(422, f"{name}: a filter may be given only once")


async def by_gpu(
    request: Request,
    gpu: Annotated[
        str | None, Query(description="A GPU's index or UUID, or a MIG UUID.", max_length=100)
    ] = None,
) -> Selection:
    """A UUID is never turned into an index, which may have been another card's."""
    if gpu is None or gpu.strip().isdecimal():
        return Selection(gpu=None if gpu is None else int(gpu))
    uuid = uuid_key(gpu)
    for card in request.app.state.daemon.snapshot.gpus:
        if card.uuid and uuid_key(card.uuid) == uuid:
            return Selection(uuids=uuids_within(card))
    if _UUID.fullmatch(uuid) or gpu.strip().upper().startswith("MIG-GPU-"):  # Before R470.
        return Selection(uuids=frozenset([uuid]))
    raise Refusal(404, f"gpu: no GPU has the index or UUID {gpu!r}")


def with_whole_cards(selection: Selection, snapshot: Snapshot) -> Selection:
    """For records that are kept by card, a MIG instance stands for the card that it is part of."""
    cards = {uuid_key(gpu.uuid) for gpu in snapshot.gpus if gpu.uuid and selection.uuids & uuids_within(gpu)}
    return replace(selection, uuids=selection.uuids | cards)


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
    try:
        return parse_moment(text, time.time())
    except (ValueError, OverflowError):
        raise Refusal(422, f"{name}: {text!r} is not a time. Give {_TIME}") from None
