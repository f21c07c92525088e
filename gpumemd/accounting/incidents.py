"""Turns an event and the traces around it into an incident."""

import secrets
import time
from dataclasses import dataclass, field, replace

from gpumemd.accounting.ledger import PoolSum
from gpumemd.accounting.series import Trace
from gpumemd.accounting.tracked import NOBODY, Moment, TrackedGpu, TrackedHolding
from gpumemd.accounting.verdict import Evidence, judge, who
from gpumemd.model import Holder, Incident, IncidentKind, Series
from gpumemd.sampling.readings import remainder
from gpumemd.units import format_bytes

LOOKBACK_SECONDS = 60


@dataclass(kw_only=True)
class Event:
    """What is known when something goes wrong. `at` is monotonic."""

    kind: IncidentKind
    gpu: TrackedGpu | None
    uuid: str | None
    at: float
    count: int = 1
    subject: Holder | None = None
    listed_pid: int | None = None  # The subject's PID in the driver's list, if that is known.
    pools: dict[TrackedHolding, PoolSum] = field(default_factory=dict)
    requested: int | None = None
    xid: int | None = None
    reason: str | None = None
    moment: Moment | None = None


def unix_time(monotonic: float) -> float:
    return round(time.time() - (time.monotonic() - monotonic), 3)


def make_incident(event: Event, timeline: tuple[Series, ...], simulated: bool) -> Incident:
    gpu, moment, subject = event.gpu, event.moment, event.subject
    holders = _holders(event, gpu, moment) if gpu and moment else []
    used = moment.level.used if moment else None
    free = remainder(gpu.usable_bytes, used) if gpu else None
    where = f"GPU {gpu.index}" if gpu else event.uuid or "a GPU"
    incident = Incident(
        id=secrets.token_hex(4),
        kind=event.kind,
        inferred=event.kind == "suspected_oom",
        time=unix_time(event.at),
        last_time=unix_time(event.at),
        count=event.count,
        gpu=gpu.index if gpu else None,
        uuid=event.uuid,
        verdict=f"{where} reported Xid {event.xid}."
        if event.xid
        else f"{where} stopped answering ({event.reason}).",
        xid=event.xid,
        requested_bytes=event.requested,
        capacity_bytes=gpu.usable_bytes if gpu else None,
        used_bytes=used,
        free_bytes=free,
        simulated=simulated,
        holders=tuple(holders),
        timeline=timeline,
    )
    if not subject:
        return incident

    listed = next((holder for holder in holders if holder.pid and holder.pid == event.listed_pid), None)
    neighbors = [holder for holder in holders if holder is not listed]
    victim = subject
    if listed:
        victim = replace(
            subject,
            memory_bytes=listed.memory_bytes,
            growth_bytes=listed.growth_bytes,
            grew_seconds_ago=listed.grew_seconds_ago,
        )
    verdict = judge(Evidence(victim, neighbors, event.requested, used, free))
    if incident.inferred:
        happened = f"ended while {where} was nearly full, and may have run out of memory"
    elif event.requested is None:
        happened = f"ran out of memory on {where}"
    else:
        happened = f"could not get {format_bytes(event.requested)} on {where}"
    return replace(
        incident,
        pid=victim.pid,
        name=victim.name,
        owner=victim.owner,
        cause=verdict.cause,
        culprit_pid=verdict.culprit_pid,
        verdict=f"{who(victim)} {happened}: {verdict.reason}.",
        holders=tuple(sorted([victim, *neighbors], key=lambda holder: -(holder.memory_bytes or 0))),
    )


def _holders(event: Event, gpu: TrackedGpu, moment: Moment) -> list[Holder]:
    holders = []
    for pid, holding in moment.holdings.items():
        size, pools = (moment.level.processes or {}).get(pid), event.pools.get(holding)
        is_recent = holding.since > event.at - LOOKBACK_SECONDS
        growth, ago = _growth(holding.memory, size, event.at, holding.baseline if is_recent else None)
        holders.append(
            Holder(
                pid=pid,
                name=holding.process.name,
                owner=holding.process.owner,
                memory_bytes=size,
                growth_bytes=growth,
                grew_seconds_ago=ago,
                pool_reserved_bytes=pools.reserved if pools else None,
                pool_used_bytes=pools.used if pools else None,
                pool_limit_bytes=pools.limit if pools else None,
            )
        )
    if unseen := moment.level.unattributed:  # A sidecar's neighbours are all in here.
        growth, ago = _growth(gpu.unattributed, unseen, event.at, None)
        holders.append(Holder(owner=NOBODY, memory_bytes=unseen, growth_bytes=growth, grew_seconds_ago=ago))
    return sorted(holders, key=lambda holder: -(holder.memory_bytes or 0))


def _growth(trace: Trace, size: int | None, at: float, baseline: int | None) -> tuple[int | None, int | None]:
    """How far `size` is above the minute's low, and how many seconds ago it passed half of that."""
    if size is None:
        return None, None
    points = trace.maxima(int(at) - LOOKBACK_SECONDS, int(at) - 1)
    low = min(point for point in (*points, baseline, size) if point is not None)
    if low == size:
        return 0, None
    below_half = (ago for ago, point in enumerate(reversed(points)) if (point or 0) <= (low + size) / 2)
    return size - low, next(below_half, LOOKBACK_SECONDS)
