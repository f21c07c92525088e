"""The HTTP application: metrics, probes, the JSON routes and the page."""

import json
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from pydantic.json_schema import models_json_schema
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect

from gpumemd import __version__
from gpumemd.accounting import job_wording, wording
from gpumemd.daemon.daemon import Daemon
from gpumemd.errors import Refusal
from gpumemd.web import api
from gpumemd.web.exposition import Exposition
from gpumemd.web.guard import Access, Guard, refusal_response
from gpumemd.web.limits import HeadLimit, ReadQueues
from gpumemd.web.responses import JsonWriter, in_slices

_STATIC = Path(__file__).with_name("static")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


class _Assets(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(_PAGE_HEADERS)  # Or a browser would mix old and new modules after an upgrade.
        return response


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds the request bodies, which the routes parse themselves."""
        document = super().openapi()
        _, bodies = models_json_schema(
            [(model, "validation") for model in api.REQUEST_MODELS],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"].update(bodies["$defs"])
        return document


def create_app(daemon: Daemon, access: Access, max_pids: int) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere, so they are off.
    app = _Application(title="gpumemd", version=__version__, docs_url=None, redoc_url=None)
    app.state.daemon = daemon
    app.state.writer = JsonWriter()
    exposition = Exposition(lambda: daemon.snapshot, max_pids)

    async def metrics(request: Request) -> Response:
        accept, encodings = (request.headers.get(name, "") for name in ("accept", "accept-encoding"))
        return in_slices(*exposition.render(accept, gzipped="gzip" in encodings))

    async def healthz(_: Request) -> Response:
        return _probe(None)

    async def readyz(_: Request) -> Response:
        return _probe(None if daemon.ready else "the first sample is still being taken")

    async def livez(_: Request) -> Response:
        return _probe(daemon.needs_restart)

    async def page(_: Request) -> Response:
        return FileResponse(_STATIC / "index.html", headers=_PAGE_HEADERS)

    for route in (metrics, healthz, readyz, livez):
        app.add_route(f"/{route.__name__}", route)
    app.add_route("/", page)
    app.add_route("/static/wording.js", _wording)
    app.include_router(api.router)
    app.mount("/static", _Assets(directory=_STATIC))

    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> Response:
        return refusal_response(refusal)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        problems = (f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return refusal_response(Refusal(422, "; ".join(problems)))

    @app.exception_handler(ClientDisconnect)
    async def left(*_: object) -> Response:
        return refusal_response(Refusal(400, "the request was cut short"))

    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_middleware(ReadQueues)
    app.add_middleware(Guard, access=access)
    app.add_middleware(HeadLimit)
    return app


async def _wording(_: Request) -> Response:
    tables = {
        "KINDS": {key: each._asdict() for key, each in wording.KINDS.items()},
        "CAUSES": {key: each.long for key, each in wording.CAUSES.items()},
        "ROLES": wording.ROLES,
        "JOB_STATES": {key: each._asdict() for key, each in job_wording.JOB_STATES.items()},
        "HOST_MEASURES": job_wording.HOST_MEASURES,
        "STORE_DOWN": wording.STORE_DOWN,
    }
    module = "".join(f"export const {name} = {json.dumps(table)};\n" for name, table in tables.items())
    return Response(module, media_type="text/javascript", headers=_PAGE_HEADERS)


def _probe(problem: str | None) -> Response:
    return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)
