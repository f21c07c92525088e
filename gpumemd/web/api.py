"""The JSON routes under /v1."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response
from pydantic import BaseModel

from gpumemd import reports
from gpumemd.accounting.explanation_rows import ViewIncident, with_passage
from gpumemd.accounting.rows import ViewSnapshot, for_views
from gpumemd.accounting.series import HISTORY_SECONDS
from gpumemd.daemon.daemon import Daemon
from gpumemd.errors import Refusal
from gpumemd.explanation import ProcessContents
from gpumemd.model import Exit, Incident, Job, Series, TrimResult
from gpumemd.selection import Selection
from gpumemd.snapshot import Gpu, Host, PoolClient, Process
from gpumemd.web.filters import ByGpu, ByOwner, ByTime, only_supported_filters, with_whole_cards
from gpumemd.web.openapi import LeanRouter
from gpumemd.web.responses import JSON, JsonWriter

_RECENT_INCIDENTS = 200


class Problem(BaseModel):
    detail: str


router = LeanRouter(
    prefix="/v1",
    dependencies=[Depends(only_supported_filters)],
    responses={"4XX": {"model": Problem, "description": "Refused"}},
)


async def _daemon(request: Request) -> Any:
    return request.app.state.daemon


async def _writer(request: Request) -> Any:
    return request.app.state.writer


TheDaemon = Annotated[Daemon, Depends(_daemon)]
TheWriter = Annotated[JsonWriter, Depends(_writer)]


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
    return {"requestBody": {"required": required, "content": {JSON: {"schema": schema}}}}


REQUEST_MODELS: list[type[BaseModel]] = [reports.Report, reports.TrimRequest, reports.ExplainRequest]


@router.get("/snapshot", response_model=ViewSnapshot)
async def snapshot(
    daemon: TheDaemon,
    json: TheWriter,
    rows: Annotated[bool, Query(description="Whether to add what `top` and the page show.")] = False,
) -> Response:
    """The whole node at one moment."""
    if not rows:
        return json.record(lambda: daemon.snapshot)
    failures = sum(gpu.oom_events for gpu in daemon.snapshot.gpus)
    recent = await daemon.store.incidents(Selection(limit=_RECENT_INCIDENTS)) if failures else []
    return json.record(lambda: for_views(daemon.snapshot, recent))


@router.get("/host", response_model=Host)
async def host(daemon: TheDaemon, json: TheWriter) -> Response:
    """The host's memory."""
    return json.record(lambda: daemon.snapshot.host)


@router.get("/gpus", response_model=list[Gpu])
async def gpus(daemon: TheDaemon, json: TheWriter, selection: ByGpu) -> Response:
    """Each GPU's ledger and sensors."""
    cards = with_whole_cards(selection, daemon.snapshot)
    return json.array(lambda: (gpu for gpu in daemon.snapshot.gpus if cards.is_on([gpu])))


@router.get("/processes", response_model=list[Process])
async def processes(daemon: TheDaemon, json: TheWriter, selection: ByOwner) -> Response:
    """The processes that are on a GPU now."""
    return json.array(
        lambda: (
            each for each in daemon.snapshot.processes if selection.matches(each.gpus, each.pid, each.owner)
        )
    )


@router.get("/processes/{pid}", response_model=Process)
async def process(daemon: TheDaemon, json: TheWriter, pid: int) -> Response:
    """One process."""
    if found := next((each for each in daemon.snapshot.processes if each.pid == pid), None):
        return json.record(lambda: found)
    raise Refusal(404, f"no process with PID {pid} is on a GPU; /v1/exited has those that ended")


@router.post(
    "/processes/{pid}/explain",
    response_model=ProcessContents,
    openapi_extra=_takes(reports.ExplainRequest, required=False),
    responses={504: {"model": Problem, "description": "The agent did not answer"}},
)
async def explain_process(daemon: TheDaemon, json: TheWriter, pid: int, request: Request) -> Response:
    """Ask a process's agent what is in its GPU memory, or what grows there. Needs the token."""
    wanted = reports.parse(reports.ExplainRequest, await _body(request) or b"{}")
    contents = await daemon.explain_process(pid, wanted.seconds)
    return json.record(lambda: contents)


@router.get("/clients", response_model=list[PoolClient])
async def clients(daemon: TheDaemon, json: TheWriter, selection: ByOwner) -> Response:
    """The programs that report their pools."""
    return json.array(
        lambda: (
            each for each in daemon.snapshot.clients if selection.matches(each.pools, each.pid, each.owner)
        )
    )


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
async def trim_client(daemon: TheDaemon, json: TheWriter, client_id: str, request: Request) -> Response:
    """Ask a client to give cached memory back. Needs the token."""
    wanted = reports.parse(reports.TrimRequest, await _body(request) or b"{}")
    result = await daemon.trim_client(client_id, wanted)
    return json.record(lambda: result)


@router.get("/history", response_model=list[Series])
async def history(
    daemon: TheDaemon,
    json: TheWriter,
    selection: ByOwner,
    seconds: Annotated[int, Query(ge=1, le=HISTORY_SECONDS)] = HISTORY_SECONDS,
    pools: Annotated[bool, Query(description="Whether to include the pools.")] = True,
) -> Response:
    """Each second's maximum, per GPU, process and pool."""
    cards = with_whole_cards(selection, daemon.snapshot) if selection.uuids else selection
    return json.array(lambda: daemon.history(cards, seconds, pools))


@router.get("/exited", response_model=list[Exit])
async def exited(daemon: TheDaemon, json: TheWriter, selection: ByTime) -> Response:
    """The GPU processes that ended, with their peaks."""
    found = await daemon.store.exits(selection)
    return json.array(lambda: found)


@router.get("/jobs", response_model=list[Job])
async def jobs(
    daemon: TheDaemon,
    json: TheWriter,
    selection: ByTime,
    job: Annotated[
        str | None, Query(description="A record's ID, a Slurm job's number or a pod's name.")
    ] = None,
    running: bool | None = None,
) -> Response:
    """What each job needed. The running ones come first."""
    found = await daemon.jobs(replace(selection, job=job and job.strip().lower()), running)
    return json.array(lambda: found)


@router.get("/jobs/{job_id}", response_model=Job)
async def job(daemon: TheDaemon, json: TheWriter, job_id: str) -> Response:
    """One job, by its record's ID. For a Slurm job's number or a pod's name, the latest."""
    if found := await daemon.jobs(Selection(job=job_id.strip().lower(), limit=1)):
        return json.record(lambda: found[0])
    raise Refusal(404, f"there is no job {job_id!r}")


@router.get("/incidents", response_model=list[Incident])
async def incidents(daemon: TheDaemon, json: TheWriter, selection: ByTime) -> Response:
    """Incidents with their verdicts, but without holders, timeline and explanation."""
    found = await daemon.store.incidents(selection)
    return json.array(lambda: found)


@router.get("/incidents/{incident_id}", response_model=ViewIncident)
async def incident(
    daemon: TheDaemon,
    json: TheWriter,
    incident_id: str,
    request: Request,
    private: Annotated[bool, Query(description="Whether to refuse an answer without the token.")] = False,
    rows: Annotated[bool, Query(description="Whether to add the explanation in words.")] = False,
) -> Response:
    """One incident, with all that was on the GPU and the minute before. The token adds names and lines."""
    if private and not request.state.has_token:
        raise request.state.access.demand_token()
    found = await daemon.incident(incident_id)
    shown = found.for_its_user() if request.state.has_token else found.for_everyone()
    return json.record(lambda: with_passage(shown) if rows else shown)
