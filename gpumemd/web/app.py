"""The FastAPI application: the JSON routes and the page."""

import json
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect

from gpumemd.accounting import job_wording, wording
from gpumemd.daemon.daemon import Daemon
from gpumemd.errors import Refusal
from gpumemd.web import api
from gpumemd.web.guard import refusal_response
from gpumemd.web.responses import JsonWriter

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
        self.openapi_schema = self.openapi_schema or api.router.document(api.REQUEST_MODELS)
        return self.openapi_schema


def create_app(daemon: Daemon) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere, so they are off.
    app = _Application(docs_url=None, redoc_url=None)
    app.state.daemon = daemon
    app.state.writer = JsonWriter()

    async def page(_: Request) -> Response:
        return FileResponse(_STATIC / "index.html", headers=_PAGE_HEADERS)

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
