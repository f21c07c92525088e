"""The JSON routes under /v1."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, TypeAdapter

from gpumemd import reports
from gpumemd.accounting.series import HISTORY_SECONDS
from gpumemd.daemon.daemon import Daemon
from gpumemd.errors import Refusal
from gpumemd.model import Exit, Gpu, Host, Incident, PoolClient, Process, Series, Snapshot, TrimResult
from gpumemd.web.filters import ByGpu, ByOwner, ByTime, no_unknown_filters

_JSON = "application/json"
_CHUNK_BYTES = 64 * 1024


class Problem(BaseModel):
    detail: str


router = APIRouter(
    prefix="/v1",
    dependencies=[Depends(no_unknown_filters)],
    responses={"4XX": {"model": Problem, "description": "Refused"}},
)


async def _daemon(request: Request) -> Any:
    return request.app.state.daemon


TheDaemon = Annotated[Daemon, Depends(_daemon)]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _json(kind: Any, value: object) -> Response:
    """What is not known is left out. The records are ours, so they are not validated again."""
    return Response(_adapter(kind).dump_json(value, exclude_none=True) + b"\n", media_type=_JSON)


async def _streamed(series: Iterable[Series]) -> AsyncIterator[bytes]:
    """History can be tens of MB, so it goes out in pieces, and scrapes get their turn in between."""
    chunk, separator = bytearray(b"["), b""
    for each in series:
        chunk += separator + _adapter(Series).dump_json(each, exclude_none=True)
        separator = b","
        if len(chunk) > _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
            await asyncio.sleep(0)
    yield bytes(chunk) + b"]\n"


async def _body(request: Request) -> bytes:
    """Whatever its content type, since `curl -d` calls JSON a form."""
    reports.check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        reports.check_size(len(body))
    return bytes(body)


def _takes(model: type[BaseModel], required: bool) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": required, "content": {_JSON: {"schema": schema}}}}


REQUEST_MODELS: list[type[BaseModel]] = [reports.Report, reports.TrimRequest]


@router.get("/snapshot", response_model=Snapshot)
async def snapshot(daemon: TheDaemon) -> Response:
    """The whole node at one moment."""
    return _json(Snapshot, daemon.snapshot)


@router.get("/host", response_model=Host)
async def host(daemon: TheDaemon) -> Response:
    """The host's memory."""
    return _json(Host, daemon.snapshot.host)


@router.get("/gpus", response_model=list[Gpu])
async def gpus(daemon: TheDaemon, selection: ByGpu) -> Response:
    """Each GPU's ledger and sensors."""
    return _json(list[Gpu], [gpu for gpu in daemon.snapshot.gpus if selection.gpu in (None, gpu.gpu)])


@router.get("/processes", response_model=list[Process])
async def processes(daemon: TheDaemon, selection: ByOwner) -> Response:
    """The processes that are on a GPU now."""
    found = [
        process
        for process in daemon.snapshot.processes
        if selection.matches([holding.gpu for holding in process.gpus], process.pid, process.owner)
    ]
    return _json(list[Process], found)


@router.get("/processes/{pid}", response_model=Process)
async def process(daemon: TheDaemon, pid: int) -> Response:
    """One process."""
    for each in daemon.snapshot.processes:
        if each.pid == pid:
            return _json(Process, each)
    raise Refusal(404, f"no process with PID {pid} is on a GPU; /v1/exited has those that ended")


@router.get("/clients", response_model=list[PoolClient])
async def clients(daemon: TheDaemon, selection: ByOwner) -> Response:
    """The programs that report their pools."""
    found = [
        client
        for client in daemon.snapshot.clients
        if selection.matches([pool.gpu for pool in client.pools], client.pid, client.owner)
    ]
    return _json(list[PoolClient], found)


@router.put("/clients/{client_id}", status_code=204, openapi_extra=_takes(reports.Report, required=True))
async def put_client(daemon: TheDaemon, client_id: str, request: Request) -> None:
    """Report a client's pools. Needs the token."""
    daemon.put_client(client_id, reports.parse(reports.Report, await _body(request)))


@router.delete("/clients/{client_id}", status_code=204)
async def delete_client(daemon: TheDaemon, client_id: str) -> None:
    """Remove a client that reports over HTTP. Needs the token."""
    daemon.remove_client(client_id)


@router.post(
    "/clients/{client_id}/trim",
    response_model=TrimResult,
    openapi_extra=_takes(reports.TrimRequest, required=False),
    responses={504: {"model": Problem, "description": "The client did not answer"}},
)
async def trim_client(daemon: TheDaemon, client_id: str, request: Request) -> Response:
    """Ask a client to give cached memory back. Needs the token."""
    wanted = reports.parse(reports.TrimRequest, await _body(request) or b"{}")
    return _json(TrimResult, await daemon.trim_client(client_id, wanted))


@router.get("/history", response_model=list[Series])
async def history(
    daemon: TheDaemon,
    selection: ByOwner,
    seconds: Annotated[int, Query(ge=1, le=HISTORY_SECONDS)] = HISTORY_SECONDS,
    pools: Annotated[bool, Query(description="Whether to include the pools.")] = True,
) -> Response:
    """Each second's maximum, per GPU, process and pool."""
    return StreamingResponse(_streamed(daemon.history(selection, seconds, pools)), media_type=_JSON)


@router.get("/exited", response_model=list[Exit])
async def exited(daemon: TheDaemon, selection: ByTime) -> Response:
    """The GPU processes that ended, with their peaks."""
    return _json(list[Exit], await daemon.store.exits(selection))


@router.get("/incidents", response_model=list[Incident])
async def incidents(daemon: TheDaemon, selection: ByTime) -> Response:
    """Incidents with their verdicts, but without holders and timeline."""
    return _json(list[Incident], await daemon.store.incidents(selection))


@router.get("/incidents/{incident_id}", response_model=Incident)
async def incident(daemon: TheDaemon, incident_id: str) -> Response:
    """One incident, with all that was on the GPU and the minute before."""
    if found := await daemon.store.incident(incident_id.strip().lower()):
        return _json(Incident, found)
    raise Refusal(404, f"there is no incident {incident_id!r}")
