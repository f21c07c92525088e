"""Hears the agents in the command's processes, and keeps each pool's peaks."""

import json
import os
import select
import socket
import threading
from typing import Any, NamedTuple

from gpumemd.protocol import MOST_REPORT_BYTES
from gpumemd.sockets import peer_of


class PoolPeak(NamedTuple):
    name: str
    uuid: str | None
    within: str | None
    peak_reserved_bytes: int
    peak_used_bytes: int


class Collector:
    def __init__(self) -> None:
        self.name = f"gpumemd-run-{os.urandom(8).hex()}"
        self.pools: dict[int, dict[tuple[str, str | None], PoolPeak]] = {}
        self.oom_events = 0
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.name)  # Abstract, so that nothing is left behind.
        self._listener.listen(socket.SOMAXCONN)
        self._stop, self._stopped = socket.socketpair()
        self._thread = threading.Thread(target=self._listen, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Returns when all that was sent so far has been read."""
        self._stop.close()
        self._thread.join()

    def _listen(self) -> None:
        agents: dict[int, tuple[socket.socket, int, bytes]] = {}
        poller = select.poll()
        for each in (self._listener, self._stopped):
            poller.register(each, select.POLLIN)
        while ready := [
            descriptor for descriptor, _ in poller.poll() if descriptor != self._stopped.fileno()
        ]:
            for descriptor in ready:
                if descriptor == self._listener.fileno():
                    connection, _ = self._listener.accept()
                    peer = peer_of(connection)
                    if peer.uid == os.geteuid():
                        agents[connection.fileno()] = connection, peer.pid, b""
                        poller.register(connection, select.POLLIN)
                    else:
                        connection.close()
                    continue
                connection, pid, unfinished = agents.pop(descriptor)
                if data := connection.recv(MOST_REPORT_BYTES):
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    agents[descriptor] = connection, pid, unfinished
                    for line in lines:
                        self._count(pid, json.loads(line))
                else:
                    poller.unregister(descriptor)
                    connection.close()

    def _count(self, pid: int, report: dict[str, Any]) -> None:
        self.oom_events += sum(oom["count"] for oom in report.get("ooms", ()))
        peaks = self.pools.setdefault(pid, {})
        for pool in report["pools"]:
            key = pool["name"], pool.get("gpu")
            peak = peaks.get(key) or PoolPeak(*key, pool.get("within"), 0, 0)
            used = max(peak.peak_used_bytes, pool["used_bytes"], pool.get("used_peak_bytes", 0))
            reserved = max(peak.peak_reserved_bytes, pool["reserved_bytes"], used)
            peaks[key] = peak._replace(peak_reserved_bytes=reserved, peak_used_bytes=used)
