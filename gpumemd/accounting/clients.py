"""The clients and their pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from gpumemd.accounting import events
from gpumemd.accounting.clock import Now
from gpumemd.accounting.options import EngineOptions
from gpumemd.accounting.series import Trace
from gpumemd.accounting.tracked import PoolSum
from gpumemd.model import Owner
from gpumemd.sampling.host.records import HostProcess

if TYPE_CHECKING:  # So that the library's sampler need not load pydantic.
    from gpumemd.reports import Ending, PoolReport, Report

_OLDEST_DATE_SECONDS = 3600


def dated(claimed: float | None, now: float) -> float | None:
    """A client's own time, unless it cannot be of our clock, as on another host."""
    return claimed if claimed is not None and now - _OLDEST_DATE_SECONDS < claimed <= now else None


class TrackedPool:
    def __init__(self, report: PoolReport, window: float) -> None:
        self.report = report
        self.reserved, self.used = Trace(window), Trace(window)


class TrackedClient:
    """`sums` are its top-level device pools, by the UUID as it gave it."""

    def __init__(
        self, client_id: str, transport: Literal["socket", "http"], uid: int | None, fallback_owner: Owner
    ) -> None:
        self.id, self.transport, self.uid = client_id, transport, uid
        self.pid: int | None = None
        self.host: HostProcess | None = None
        self.report: Report | None = None
        self.pools: dict[tuple[str, str | None], TrackedPool] = {}
        self.sums: dict[str, PoolSum] = {}
        self.allow_trim = False
        self.reported_at = 0.0
        self.heard_at = -math.inf
        self.has_left = False
        self.ending: Ending | None = None
        self.ending_at: float | None = None
        self._given_name: str | None = None
        self._fallback_owner = fallback_owner

    @property
    def name(self) -> str:
        return self._given_name or (self.host.name if self.host and self.transport == "socket" else self.id)

    @property
    def owner(self) -> Owner:
        return self.host.owner if self.host else self._fallback_owner

    @property
    def workload(self) -> Owner:
        return self.host.workload if self.host else self._fallback_owner.workload()

    def note_ending(self, ending: Ending, at: float | None, now: float) -> None:
        self.ending, self.ending_at = ending, self.ending_at or dated(at, now) or now
        if self.host and ending.status is not None:
            self.host.told_status = ending.status

    def rename(self, name: str | None) -> None:
        self._given_name = name or (self._given_name if self.transport == "socket" else None)


class Registry:
    """The clients that have reported."""

    def __init__(self, options: EngineOptions, emit: events.Emit) -> None:
        self._options, self._emit = options, emit
        self._clients: dict[str, TrackedClient] = {}
        self._by_pid: dict[int | None, dict[str, TrackedClient]] = {}
        self._filed_under: dict[str, int | None] = {}

    def __iter__(self) -> Iterator[TrackedClient]:
        return iter(self._clients.values())

    def with_pid(self, pid: int) -> Iterator[TrackedClient]:
        return iter(self._by_pid.get(pid, {}).values())

    def update(self, client: TrackedClient, report: Report, now: Now) -> None:
        self._clients[client.id] = client
        self._unfile(client)
        self._by_pid.setdefault(client.pid, {})[client.id] = client
        self._filed_under[client.id] = client.pid

        read_at = dated(report.at, now.monotonic)
        client.report, client.reported_at, client.heard_at = report, now.unix, now.monotonic
        client.rename(report.name)
        self._set_pools(client, report.pools, now.monotonic)
        self._sum_pools(client, read_at or now.monotonic, is_dated=read_at is not None)
        self._emit(events.PoolsChanged(client))
        for failure in report.ooms:
            self._emit(events.AllocationFailed(client, failure))

    def remove(self, client: TrackedClient, now: Now) -> None:
        if self._clients.get(client.id) is client:
            self._set_pools(client, [], now.monotonic)
            client.sums, client.has_left = {}, True
            del self._clients[client.id]
            self._unfile(client)
            self._emit(events.PoolsChanged(client))

    def _unfile(self, client: TrackedClient) -> None:
        if client.id in self._filed_under:
            pid = self._filed_under.pop(client.id)
            del self._by_pid[pid][client.id]
            if not self._by_pid[pid]:
                del self._by_pid[pid]

    def _set_pools(self, client: TrackedClient, reports: list[PoolReport], now: float) -> None:
        earlier, client.pools = client.pools, {}
        is_young = bool(client.host and self._options.covers_life(client.host.started, now))
        for report in reports:
            key = report.key
            known = earlier.pop(key, None)
            last = known.report if known else None
            client.pools[key] = pool = known or TrackedPool(report, self._options.peak_window)
            pool.report = report
            pool.reserved.set(now, report.reserved_bytes)
            pool.used.set(now, report.used_bytes)
            # A mark that fell was reset by the job, and so has been reached since then too.
            if (mark := report.used_peak_bytes) and (mark != last.used_peak_bytes if last else is_young):
                pool.used.touch(now, mark)
                pool.reserved.touch(now, mark)
            if (mark := report.reserved_peak_bytes) and (
                mark != last.reserved_peak_bytes if last else is_young
            ):
                pool.reserved.touch(now, mark)
        for pool in earlier.values():
            pool.reserved.set(now, None)
            pool.used.set(now, None)
            self._emit(events.PoolEnded(client, pool, now))

    def _sum_pools(self, client: TrackedClient, at: float, is_dated: bool) -> None:
        """Only top-level device pools enter the ledger. A nested one is counted with its parent."""
        earlier, client.sums = client.sums, {}
        for pool in client.pools.values():
            report = pool.report
            if (uuid := report.gpu) and not report.within:
                own = PoolSum(
                    reserved=report.reserved_bytes,
                    used=report.used_bytes,
                    graph=report.graph_bytes or 0,
                    peak_used=max(report.used_peak_bytes or 0, report.used_bytes),
                    peak_reserved=report.reserved_peak_bytes,
                    limit=report.limit_bytes,
                    since=at,
                    at=at,
                    is_dated=is_dated,
                )
                client.sums[uuid] = own.plus(client.sums.get(uuid))
        for uuid, pools in client.sums.items():
            if uuid in earlier and earlier[uuid].reserved == pools.reserved:
                client.sums[uuid] = pools._replace(since=min(earlier[uuid].since, at))
