"""What every request passes, and the few routes that Prometheus and the kubelet ask for.

On most nodes nobody asks for more. FastAPI, with the JSON routes and the page, is loaded when somebody does.
"""

import asyncio
import time
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gpumemd.daemon.daemon import Daemon
from gpumemd.errors import Refusal
from gpumemd.heap import release_free_memory
from gpumemd.web.exposition import Exposition
from gpumemd.web.guard import Access, Guard, refusal_response
from gpumemd.web.limits import HeadLimit, ReadQueues
from gpumemd.web.responses import in_slices
from gpumemd.web.rhythm import Rhythms


def create_front(daemon: Daemon, access: Access, max_pids: int) -> ASGIApp:
    scrapes = _Scrapes(daemon, max_pids)
    daemon.after_sample = scrapes.prepare

    def healthz(_: Request) -> Response:
        return _probe(None)

    def readyz(_: Request) -> Response:
        return _probe(None if daemon.ready else "the first sample is still being taken")

    def livez(_: Request) -> Response:
        return _probe(daemon.needs_restart)

    answers = {f"/{answer.__name__}": answer for answer in (scrapes.metrics, healthz, readyz, livez)}
    all_else = ReadQueues(_LateApp(daemon))

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = all_else
        if answer := answers.get(scope["path"].removesuffix("/")):
            app = answer(Request(scope)) if scope["method"] in ("GET", "HEAD") else _only_for_reading()
        await app(scope, receive, send)

    return HeadLimit(Guard(route, access))


def _only_for_reading() -> Response:
    response = refusal_response(Refusal(405, "Method Not Allowed"))
    response.headers["Allow"] = "GET, HEAD"
    return response


def _probe(problem: str | None) -> Response:
    return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)


class _Scraper(NamedTuple):
    host: str | None
    accept: str
    takes_gzip: bool


class _Scrapes:
    def __init__(self, daemon: Daemon, max_pids: int) -> None:
        self._interval = daemon.interval
        self._exposition = Exposition(lambda: daemon.snapshot, max_pids)
        self._rhythms: Rhythms[_Scraper] = Rhythms()

    def metrics(self, request: Request) -> Response:
        accept, encodings = (request.headers.get(name, "") for name in ("accept", "accept-encoding"))
        scraper = _Scraper(request.client.host if request.client else None, accept, "gzip" in encodings)
        self._rhythms.note(scraper, time.monotonic())
        return in_slices(*self._exposition.render(scraper.accept, scraper.takes_gzip))

    def prepare(self) -> None:
        for scraper in self._rhythms.expected(time.monotonic(), self._interval):
            self._exposition.render(scraper.accept, scraper.takes_gzip)


class _LateApp:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._app: ASGIApp | None = None
        self._loading = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._loading:
            self._app = self._app or await asyncio.to_thread(self._load)
        await self._app(scope, receive, send)

    def _load(self) -> ASGIApp:
        from gpumemd.web.app import create_app

        app = create_app(self._daemon)
        release_free_memory()
        return app
