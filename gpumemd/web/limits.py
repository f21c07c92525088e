"""The limits that docs/api.md states, and the middleware for those that concern a single request."""

import asyncio
import resource
from collections import Counter

from starlette.types import ASGIApp, Receive, Scope, Send

from gpumemd.errors import Refusal
from gpumemd.web.guard import refusal_response

MOST_URL_BYTES = 8 * 1024
MOST_HEAD_BYTES = 64 * 1024  # Browsers send the cookies of every other program on localhost.
MOST_BODY_PIECES = 2048
MOST_CONNECTIONS = 256
REQUEST_SECONDS = 10.0
RESPONSE_SECONDS = 120.0
IDLE_SECONDS = 75.0  # Longer than a scrape interval, so that Prometheus keeps its connection.
SLOW_READER_SECONDS = 5.0
MOST_SLOW_READERS = 4
MOST_READS_AT_ONCE = 5  # For each route. More than the slow readers, so that those never take them all.

_LARGE_ROUTES = ("snapshot", "processes", "clients", "history", "exited", "jobs", "incidents")


def most_connections() -> int:
    """HTTP leaves most descriptors to the samplers, the store and the clients on the socket."""
    return min(MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


class HeadLimit:
    """The parser refuses a head that grows past the limit. This refuses one that arrived in one piece."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, url_bytes = self._app, len(scope["raw_path"]) + len(scope["query_string"])
        if url_bytes > MOST_URL_BYTES:
            app = refusal_response(Refusal(414, f"a URL may have at most {MOST_URL_BYTES} bytes"))
        elif (
            url_bytes + sum(len(name) + len(value) + 4 for name, value in scope["headers"]) > MOST_HEAD_BYTES
        ):
            app = refusal_response(Refusal(431, f"the headers may have at most {MOST_HEAD_BYTES} bytes"))
        await app(scope, receive, send)


class ReadQueues:
    """A read keeps its records in memory until they are sent, so only a few run at once and the rest wait."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._places = {f"/v1/{route}": asyncio.Semaphore(MOST_READS_AT_ONCE) for route in _LARGE_ROUTES}
        self._reads: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = "/".join(scope["path"].split("/")[:3])
        if scope["method"] != "GET" or route not in self._places:
            await self._app(scope, receive, send)
        elif self._reads[route] >= MOST_CONNECTIONS:  # A read stays in the queue when its reader leaves.
            await refusal_response(Refusal(429, f"too many reads of {route} are waiting"))(
                scope, receive, send
            )
        else:
            self._reads[route] += 1
            try:
                async with self._places[route]:
                    await self._app(scope, receive, send)
            finally:
                self._reads[route] -= 1
