"""Runs the application under uvicorn, on the daemon's loop."""

import asyncio
import contextlib
import signal
import socket
import ssl
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import ServerState

from gpumemd.errors import GpumemdError
from gpumemd.web import limits
from gpumemd.web.connections import Acceptor

_GRACE_SECONDS = 1


def listen(host: str, port: int) -> socket.socket:
    """With no host: all addresses, IPv4 and IPv6."""
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror or error).partition(" (while")[0]
        raise GpumemdError(f"cannot listen on {host}:{port}: {cause}") from None


class Server:
    """Uvicorn's own server would wake ten times a second, and accept connections without limit."""

    def __init__(self, app: ASGIApp, certificate: Path | None, key: Path | None) -> None:
        config = uvicorn.Config(
            _quiet_when_cancelled(app),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(limits.IDLE_SECONDS),
            ssl_certfile=certificate and str(certificate),
            ssl_keyfile=key and str(key),
        )
        try:
            config.load()
        except (ssl.SSLError, OSError) as error:
            raise GpumemdError(
                f"cannot use {certificate} and {key} as a TLS certificate and key: {error}"
            ) from None
        self._config = config
        self._stop = asyncio.Event()

    def stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)

    def stop(self) -> None:
        self._stop.set()

    async def serve(self, sockets: list[socket.socket]) -> None:
        """Until it is stopped. An error that ends the accepting is raised."""
        [listener], state = sockets, ServerState()
        acceptor = Acceptor(listener, self._config, state)
        accepting, stopped = asyncio.create_task(acceptor.run()), asyncio.create_task(self._stop.wait())
        try:
            done, _ = await asyncio.wait([accepting, stopped], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            accepting.cancel()
            stopped.cancel()
            await asyncio.wait([accepting, stopped])
            listener.close()
            await _let_finish(state)
            for connection in list(acceptor.open):
                connection.drop()
            await asyncio.sleep(0)  # The requests learn that their connections are gone.
            for task in state.tasks:
                task.cancel()
            await _let_finish(state)


def _quiet_when_cancelled(app: ASGIApp) -> ASGIApp:
    """Uvicorn would log a traceback for each request that a stop cuts short."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    return run


async def _let_finish(state: ServerState) -> None:
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=_GRACE_SECONDS)
