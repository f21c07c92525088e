"""Lets clients in, within the limits, and drops those that have gone."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from typing import TYPE_CHECKING, Any, Protocol

from gpumemd import protocol
from gpumemd.accounting.clients import TrackedClient
from gpumemd.errors import Refusal
from gpumemd.model import Owner
from gpumemd.ratelimit import RateLimit
from gpumemd.sockets import Peer
from gpumemd.watching.feeder import Feeder

if TYPE_CHECKING:
    from gpumemd.reports import ChildEnded, Report

MOST_CLIENTS = 4096
MOST_POOLS = 16384
# All HTTP clients together count as one user.
MOST_CLIENTS_PER_USER = 1024
MOST_POOLS_PER_USER = 4096
REPORTS_PER_SECOND = 20
REPORT_BURST = 300  # More than a socket holds, so the backlog after a stall of ours is not refused.
HTTP_EXPIRY_SECONDS = 30.0
SOCKET_ID_PREFIX = "socket:"
_LAST_WORDS_SECONDS = 0.5  # A dead process's last report may still be unread.


class WayBack(Protocol):
    """To a client on the socket."""

    @property
    def has_backlog(self) -> bool: ...
    async def ask(self, kind: str, request: dict[str, Any], seconds: float) -> Any: ...
    def hang_up(self) -> None: ...


class Seat:
    """A client's place with the daemon."""

    def __init__(self, client: TrackedClient, way_back: WayBack | None) -> None:
        self.client, self.way_back = client, way_back
        self.expires = math.inf
        self._rate = RateLimit(REPORTS_PER_SECOND, REPORT_BURST)

    def spend(self) -> None:
        if not self._rate.allow():
            raise Refusal(429, f"a client may send {REPORTS_PER_SECOND} reports a second")


class Admission:
    """`changes` counts what must show before the next sample: clients that come or go, and their failures."""

    def __init__(self, feeder: Feeder, most_clients: int = MOST_CLIENTS) -> None:
        self._feeder, self._registry, self._table = feeder, feeder.engine.registry, feeder.table
        self._most, self._most_per_user = most_clients, min(MOST_CLIENTS_PER_USER, most_clients // 2)
        self.seats: dict[str, Seat] = {}
        self.changes = 0
        self._clients_of: Counter[int | None] = Counter()
        self._pools_of: Counter[int | None] = Counter()

    def get(self, client_id: str) -> Seat:
        seat = self.seats.get(client_id)
        if seat is None or seat.client.report is None:
            raise Refusal(404, f"there is no client {client_id!r}")
        return seat

    def named(self, name: str, uid: int) -> list[Seat]:
        """The clients with this ID, name or PID that the user may direct. Root may direct anyone's."""
        clients = self._registry
        named = [self.seats[each.id] for each in clients if name in (each.id, each.name, str(each.pid))]
        if not named:
            raise Refusal(404, f"no client has the ID, name or PID {name!r}")
        if permitted := [seat for seat in named if uid in (0, seat.client.uid) or not seat.way_back]:
            return permitted
        raise Refusal(403, f"client {name!r} belongs to another user")

    def may_look_inside(self, asker: TrackedClient, uid: int | None, owner: Owner | None) -> bool:
        """Pods often share a UID, or all run as root. So a container sees only itself and its namespace."""
        us, theirs = self._table.find(os.getpid()), asker.owner
        is_near = not theirs.container_id or any(
            theirs.container_id == each.container_id
            or (theirs.namespace and theirs.namespace == each.namespace)
            for each in filter(None, (owner, us.owner if us else None))
        )
        return asker.uid in (0, uid) and is_near

    def connect(self, peer: Peer, way_back: WayBack) -> Seat:
        """A socket client, which is who the kernel says it is."""
        client_id = stem = f"{SOCKET_ID_PREFIX}{peer.pid}"
        number = 1
        while client_id in self.seats:
            number += 1
            client_id = f"{stem}-{number}"
        seat = self._admit(client_id, peer.uid, way_back)
        if peer.pid:
            seat.client.pid, seat.client.host = peer.pid, self._table.find(peer.pid)
        return seat

    def put(self, client_id: str, report: Report) -> None:
        """A report from a holder of the token, who may speak for any process."""
        if client_id.startswith(SOCKET_ID_PREFIX):
            raise Refusal(403, f"IDs that start with {SOCKET_ID_PREFIX!r} belong to clients on the socket")
        if len(client_id) > protocol.LONGEST_NAME:
            raise Refusal(422, f"a client's ID may have at most {protocol.LONGEST_NAME} characters")
        seat = self.seats.get(client_id) or self._admit(client_id, None, None)
        client = seat.client
        try:
            seat.spend()
            self._check_room(client, report)
        except Refusal:
            if client.report is None:
                self.remove(seat)
            raise
        if report.pid != client.pid:
            client.pid, client.host = report.pid, self._table.find(report.pid) if report.pid else None
        seat.expires = time.monotonic() + HTTP_EXPIRY_SECONDS
        self.update(client, report)
        self.changes += 1

    def _admit(self, client_id: str, uid: int | None, way_back: WayBack | None) -> Seat:
        if self._clients_of[uid] >= self._most_per_user:
            raise Refusal(429, f"one user may have {self._most_per_user} clients")
        if len(self.seats) >= self._most:
            raise Refusal(429, f"the daemon takes {self._most} clients")
        client = TrackedClient(
            client_id, "socket" if way_back else "http", uid, self._table.owners.of_user(uid)
        )
        self._clients_of[uid] += 1
        self.seats[client_id] = seat = Seat(client, way_back)
        return seat

    def _check_room(self, client: TrackedClient, report: Report) -> None:
        more = len(report.pools) - len(client.pools)
        if self._pools_of[client.uid] + more > MOST_POOLS_PER_USER:
            raise Refusal(429, f"pools: one user may have {MOST_POOLS_PER_USER} of them")
        # The first few of any user are taken even so, or others could use up all the room.
        if (
            more > 0
            and self._pools_of[client.uid] + more > protocol.MOST_POOLS
            and self._pools_of.total() + more > MOST_POOLS
        ):
            raise Refusal(429, f"pools: the daemon takes {MOST_POOLS} of them")

    def update(self, client: TrackedClient, report: Report) -> None:
        self._check_room(client, report)
        self._pools_of[client.uid] += len(report.pools) - len(client.pools)
        self.changes += client.report is None or bool(report.ooms)
        self._registry.update(client, report, self._feeder.tell_time())

    def child_ended(self, parent: TrackedClient, child: ChildEnded) -> None:
        for process in self._feeder.engine.wanted_processes():
            if process.pid == child.pid and process.parent_pid == parent.pid:
                process.told_status = child.status

    def remove(self, seat: Seat) -> None:
        client = seat.client
        if self.seats.get(client.id) is seat:
            del self.seats[client.id]
            self._clients_of[client.uid] -= 1
            self._pools_of[client.uid] -= len(client.pools)
            self.changes += client.report is not None
            self._registry.remove(client, self._feeder.tell_time())

    def refresh(self, now: float) -> None:
        """Drop clients that expired, and those whose process ended while a fork holds its socket open."""
        for seat in list(self.seats.values()):
            if now > seat.expires and not (seat.way_back and seat.way_back.has_backlog):
                self.remove(seat)
                if seat.way_back:
                    seat.way_back.hang_up()
            elif seat.client.host and seat.client.host.ended:
                seat.expires = min(seat.expires, now + _LAST_WORDS_SECONDS)
