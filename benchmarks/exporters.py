"""Starts the two exporters, and reads what they cost."""

import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

PROMETHEUS_HEADERS = {
    "Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "Accept-Encoding": "gzip",
}

# For its default host name, the peer would look up a route to a private address.
_PEER = "import nvitop_exporter.cli as cli; cli.get_ip_address = lambda: '127.0.0.1'; cli.main()"


class Exporter:
    def __init__(self, name: str, process: psutil.Popen, port: int, socket_path: str = "") -> None:
        self.name, self.process, self.port, self.socket = name, process, port, socket_path
        self.seconds_to_first_scrape = 0.0

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """From the scheduler's nanosecond counts, since clock ticks are too coarse."""
        return sum(cpu_seconds(process.pid) for process in self.processes())

    def pss_bytes(self) -> int:
        return sum(process.memory_full_info().pss for process in self.processes())

    def fetch(self, path: str, headers: dict[str, str] | None = None) -> tuple[bytes, float]:
        """The body and the seconds that it took, on a new connection."""
        started = time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise RuntimeError(f"{self.name} answered {path} with {response.status}")
        return body, time.perf_counter() - started

    def json(self, path: str) -> Any:
        return json.loads(self.fetch(path)[0])


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # The kernel's ID for that process's CPU clock.


def median_seconds(command: list[str], runs: int) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _running(
    name: str, command: list[str], port: int, sign: bytes, socket_path: str = ""
) -> Iterator[Exporter]:
    started = time.perf_counter()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    exporter = Exporter(name, process, port, socket_path)
    try:
        while True:
            with contextlib.suppress(ConnectionError):
                if sign in exporter.fetch("/metrics")[0]:
                    break
            if process.poll() is not None or time.perf_counter() - started > 60:
                raise RuntimeError(f"{name} shows no GPU")
            time.sleep(0.02)
        exporter.seconds_to_first_scrape = time.perf_counter() - started
        yield exporter
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def ours(*flags: str) -> Iterator[Exporter]:
    port = _free_port()
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "socket"))
        places = ["--listen", f"127.0.0.1:{port}", "--socket", path, "--state-dir", directory]
        command = [sys.executable, "-m", "gpumemd", "serve", *places, *flags]
        sign = b"\ngpumemd_gpu_memory_used_bytes{"
        with _running(" ".join(["gpumemd", *flags]), command, port, sign, path) as exporter:
            yield exporter


def peer() -> contextlib.AbstractContextManager[Exporter]:
    port = _free_port()
    command = [sys.executable, "-c", _PEER, "--bind-address", "127.0.0.1", "--port", str(port)]
    return _running("nvitop-exporter", command, port, b"\ngpu_memory_used_MiB{")
