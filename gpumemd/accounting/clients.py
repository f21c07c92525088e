"""The registry of clients and their pools."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from gpumemd.accounting.series import Trace
from gpumemd.errors import Refusal
from gpumemd.model import Owner
from gpumemd.protocol import LONGEST_NAME
from gpumemd.ratelimit import RateLimit
from gpumemd.reports import OomReport, PoolReport, Report, TrimRequest
from gpumemd.sampling.host.identity import Identities, Identity
from gpumemd.sockets import Peer

MOST_CLIENTS = 4096
# All HTTP clients together count as one user.
MOST_CLIENTS_PER_USER = 1024
MOST_POOLS_PER_USER = 4096
REPORTS_PER_SECOND = 20
REPORT_BURST = 300  # More than a socket holds, so the backlog after a stall of ours is not refused.
HTTP_EXPIRY_SECONDS = 30.0
SOCKET_ID_PREFIX = "socket:"
_LAST_WORDS_SECONDS = 0.5  # A dead process's last report may still be unread.


class Line(Protocol):
    """The way back to a client on the socket."""

    async def trim(self, request: TrimRequest) -> int: ...
    def hang_up(self) -> None: ...


class TrackedPool:
    def __init__(self, report: PoolReport, window: float) -> None:
        self.report = report
        self.reserved, self.used = Trace(window), Trace(window)


class TrackedClient:
    def __init__(self, client_id: str, uid: int | None, line: Line | None, fallback_owner: Owner) -> None:
        self.id, self.uid, self.line = client_id, uid, line
        self.name = client_id
        self.pid: int | None = None
        self.identity: Identity | None = None
        self.report: Report | None = None
        self.pools: dict[tuple[str, str | None], TrackedPool] = {}
        self.allow_trim = False
        self.reported_at = 0.0
        self.expires = float("inf")
        self.rate = RateLimit(REPORTS_PER_SECOND, REPORT_BURST)
        self._fallback_owner = fallback_owner

    @property
    def owner(self) -> Owner:
        return self.identity.owner if self.identity else self._fallback_owner

    def spend(self) -> None:
        if not self.rate.allow():
            raise Refusal(429, f"a client may send {REPORTS_PER_SECOND} reports a second")


class Witness(Protocol):
    def pool_ended(self, client: TrackedClient, pool: TrackedPool, when: float) -> None: ...
    def oom(self, client: TrackedClient, oom: OomReport) -> None: ...
    def clients_changed(self) -> None: ...


class Registry:
    def __init__(self, window: float, identities: Identities, witness: Witness) -> None:
        self._window, self._identities, self._witness = window, identities, witness
        self._clients: dict[str, TrackedClient] = {}
        self._clients_of: Counter[int | None] = Counter()
        self._pools_of: Counter[int | None] = Counter()

    def __iter__(self) -> Iterator[TrackedClient]:
        """The clients that have reported."""
        return (client for client in self._clients.values() if client.report is not None)

    def get(self, client_id: str) -> TrackedClient:
        client = self._clients.get(client_id)
        if client is None or client.report is None:
            raise Refusal(404, f"there is no client {client_id!r}")
        return client

    def connect(self, peer: Peer, line: Line) -> TrackedClient:
        """A socket client, which is who the kernel says it is."""
        client_id = stem = f"{SOCKET_ID_PREFIX}{peer.pid}"
        number = 1
        while client_id in self._clients:
            number += 1
            client_id = f"{stem}-{number}"
        client = self._admit(client_id, peer.uid, line)
        if peer.pid:
            client.pid, client.identity = peer.pid, self._identities.identify(peer.pid)
        client.name = client.identity.name if client.identity else client_id
        return client

    def put(self, client_id: str, report: Report) -> None:
        """A report from a holder of the token, who may speak for any process."""
        if client_id.startswith(SOCKET_ID_PREFIX):
            raise Refusal(403, f"IDs that start with {SOCKET_ID_PREFIX!r} belong to clients on the socket")
        if len(client_id) > LONGEST_NAME:
            raise Refusal(422, f"a client's ID may have at most {LONGEST_NAME} characters")
        client = self._clients.get(client_id) or self._admit(client_id, None, None)
        try:
            client.spend()
            self._check_room(client, report)
        except Refusal:
            if client.report is None:
                self.remove(client)
            raise
        if report.pid != client.pid:
            client.pid = report.pid
            client.identity = self._identities.identify(report.pid) if report.pid else None
        client.name, client.expires = client_id, time.monotonic() + HTTP_EXPIRY_SECONDS
        self.update(client, report)
        self._witness.clients_changed()

    def _admit(self, client_id: str, uid: int | None, line: Line | None) -> TrackedClient:
        if self._clients_of[uid] >= MOST_CLIENTS_PER_USER:
            raise Refusal(429, f"one user may have {MOST_CLIENTS_PER_USER} clients")
        if len(self._clients) >= MOST_CLIENTS:
            raise Refusal(429, f"the daemon takes {MOST_CLIENTS} clients")
        self._clients_of[uid] += 1
        owner = self._identities.owner_without_process(uid)
        self._clients[client_id] = client = TrackedClient(client_id, uid, line, owner)
        return client

    def _check_room(self, client: TrackedClient, report: Report) -> None:
        if self._pools_of[client.uid] - len(client.pools) + len(report.pools) > MOST_POOLS_PER_USER:
            raise Refusal(429, f"pools: one user may have {MOST_POOLS_PER_USER} of them")

    def update(self, client: TrackedClient, report: Report) -> None:
        self._check_room(client, report)
        is_first, client.report, client.reported_at = client.report is None, report, time.time()
        client.name = report.name or client.name
        self._set_pools(client, report.pools)
        for oom in report.ooms:
            self._witness.oom(client, oom)
        if is_first or report.ooms:
            self._witness.clients_changed()

    def _set_pools(self, client: TrackedClient, reports: list[PoolReport]) -> None:
        now = time.monotonic()
        earlier, client.pools = client.pools, {}
        self._pools_of[client.uid] += len(reports) - len(earlier)
        for report in reports:
            key, mark = report.key, report.used_peak_bytes
            if pool := earlier.pop(key, None):
                # A mark that fell was reset by the job, and so has been reached since then too.
                mark_is_recent = mark != pool.report.used_peak_bytes
            else:
                pool = TrackedPool(report, self._window)
                mark_is_recent = bool(client.identity and client.identity.stat.age_seconds < self._window)
            client.pools[key], pool.report = pool, report
            pool.reserved.set(now, report.reserved_bytes)
            pool.used.set(now, report.used_bytes)
            if mark and mark_is_recent:
                pool.used.touch(now, mark)
                pool.reserved.touch(now, mark)
        for pool in earlier.values():
            pool.reserved.set(now, None)
            pool.used.set(now, None)
            self._witness.pool_ended(client, pool, now)

    def remove(self, client: TrackedClient) -> None:
        if self._clients.get(client.id) is client:
            self._set_pools(client, [])
            del self._clients[client.id]
            self._clients_of[client.uid] -= 1
            if client.report is not None:
                self._witness.clients_changed()

    def refresh(self, now: float) -> None:
        """Drop clients that expired, and those whose process ended while a fork holds its socket open."""
        for client in list(self._clients.values()):
            if now > client.expires:
                self.remove(client)
                if client.line:
                    client.line.hang_up()
            elif client.identity and not client.identity.is_alive():
                client.expires = min(client.expires, now + _LAST_WORDS_SECONDS)
