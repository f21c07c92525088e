"""Runs the application under uvicorn, on the daemon's loop."""

import asyncio
import contextlib
import signal
import socket
import ssl
from collections.abc import Generator
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from gpumemd.errors import GpumemdError


def listen(host: str, port: int) -> socket.socket:
    """With no host: all addresses, IPv4 and IPv6."""
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror or error).partition(" (while")[0]
        raise GpumemdError(f"cannot listen on {host}:{port}: {cause}") from None


class Server(uvicorn.Server):
    """Sleeps until a signal comes, where uvicorn's own wakes ten times a second and then dies by it."""

    def __init__(self, app: FastAPI, certificate: Path | None, key: Path | None) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # Longer than a scrape interval, so that Prometheus keeps its connection.
            timeout_graceful_shutdown=1,
            ssl_certfile=certificate and str(certificate),
            ssl_keyfile=key and str(key),
        )
        try:
            config.load()
        except (ssl.SSLError, OSError) as error:
            raise GpumemdError(
                f"cannot use {certificate} and {key} as a TLS certificate and key: {error}"
            ) from None
        super().__init__(config)
        self._stop = asyncio.Event()

    def stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        await self._stop.wait()
