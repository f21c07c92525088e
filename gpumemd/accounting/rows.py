"""What `top` and the page show of a snapshot: its processes and pools as the rows of one table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

from gpumemd.model import Incident, Owner
from gpumemd.snapshot import Gpu, Holding, Pool, PoolClient, Process, Snapshot


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolRow:
    """A pool below its row. Its memory is what it has reserved, and its peak is that of its live memory."""

    name: str
    memory_bytes: int
    live_bytes: int
    cached_bytes: int
    peak_bytes: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessRow:
    """A process on one GPU, or a client's pools in a place where the driver lists no process for them.

    `place` is "0", "0:1" for a MIG instance, or "host"; a GPU that the daemon cannot see has none.
    `detail` tells processes of one name apart: "rank 3, worker". A row is `long_idle` after the
    daemon's `--idle-after`.
    """

    gpu: int | None = None
    uuid: str | None = None
    place: str | None = None
    pid: int | None = None
    name: str | None = None
    detail: str | None = None
    owner: Owner
    job_id: str | None = None
    memory_bytes: int | None = None
    live_bytes: int | None = None
    cached_bytes: int | None = None
    outside_bytes: int | None = None
    peak_bytes: int | None = None
    growth_bytes_per_minute: int | None = None
    seconds_until_full: int | None = None
    utilization_ratio: float | None = None
    idle_seconds: int | None = None
    long_idle: bool = False
    host_rss_bytes: int | None = None
    clients: tuple[str, ...] = ()
    pools: tuple[PoolRow, ...] = ()
    problems: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ViewSnapshot(Snapshot):
    """The mappings are by GPU index.

    `caught_oom_events` is how many of its `oom_events` a job is known to have survived.
    `filling` is the row whose growth will fill it first.
    """

    rows: tuple[ProcessRow, ...] | None = None
    caught_oom_events: dict[int, int] | None = None
    filling: dict[int, ProcessRow] | None = None


def for_views(snapshot: Snapshot, incidents: Sequence[Incident]) -> ViewSnapshot:
    """`incidents` has the newest first."""
    rows = rows_of(snapshot)
    soonest_last = sorted(rows, key=lambda row: -(row.seconds_until_full or 0))
    return ViewSnapshot(
        **{field.name: getattr(snapshot, field.name) for field in fields(Snapshot)},
        rows=rows,
        caught_oom_events={gpu.gpu: _caught(gpu, incidents) for gpu in snapshot.gpus},
        filling={
            row.gpu: row for row in soonest_last if row.gpu is not None and row.seconds_until_full is not None
        },
    )


def _caught(gpu: Gpu, incidents: Iterable[Incident]) -> int:
    """The counter began with the daemon, so only the newest incidents, up to its value, are part of it."""
    caught, left = 0, gpu.oom_events
    for incident in incidents:
        if incident.kind == "oom" and incident.gpu == gpu.gpu:
            count = min(incident.count, left)
            left -= count
            caught += count if incident.fatal is False else 0
    return caught


def mig_places(gpus: Iterable[Gpu]) -> dict[str | None, str]:
    """By UUID: "2:0" is the first instance of GPU 2."""
    return {each.uuid: f"{gpu.gpu}:{i}" for gpu in gpus for i, each in enumerate(gpu.mig)}


def rows_of(snapshot: Snapshot) -> tuple[ProcessRow, ...]:
    """By GPU, then GPUs that the daemon cannot see, then the host; the largest first in each."""
    rows: list[ProcessRow] = []
    # Where the ledger counted no pools, a client with that PID is not that process.
    with_pools: dict[tuple[int | None, int | None], int] = {}
    first_of_pid: dict[int | None, int] = {}
    for process in snapshot.processes:
        for holding in process.gpus:
            first_of_pid.setdefault(process.pid, len(rows))
            if holding.pool_used_bytes is not None:
                with_pools[process.pid, holding.gpu] = len(rows)
            rows.append(_of_holding(process, holding, snapshot.idle_after_seconds))

    job_ids: dict[int | None, str | None] = {process.pid: process.job_id for process in snapshot.processes}
    joined: dict[int, list[tuple[PoolClient, list[Pool]]]] = defaultdict(list)
    for client in snapshot.clients:
        for pools in _by_place(client):
            position = with_pools.get((client.pid, pools[0].gpu)) if pools else first_of_pid.get(client.pid)
            if position is None:
                position = len(rows)
                rows.append(replace(_of_client(client, pools), job_id=job_ids.get(client.pid)))
            joined[position].append((client, pools))

    for position, parts in joined.items():
        rows[position] = replace(
            rows[position],
            clients=tuple(dict.fromkeys(client.name for client, _ in parts)),
            pools=tuple(_of_pool(pool) for _, pools in parts for pool in pools),
            problems=tuple(dict.fromkeys(problem for client, _ in parts for problem in client.problems)),
        )
    instances = mig_places(snapshot.gpus)
    rows = [replace(row, place=instances[row.uuid]) if row.uuid in instances else row for row in rows]
    rows.sort(key=lambda row: (row.gpu is None, row.gpu or 0, not row.uuid, -(row.memory_bytes or 0)))
    return tuple(rows)


def _by_place(client: PoolClient) -> Iterator[list[Pool]]:
    """A client with problems is shown even if they left it no pool."""
    groups: dict[str | None, list[Pool]] = defaultdict(list)
    for pool in client.pools:
        groups[pool.uuid].append(pool)
    yield from groups.values()
    if client.problems and not groups:
        yield []


def _of_holding(process: Process, holding: Holding, idle_after: float | None) -> ProcessRow:
    details = [] if process.rank is None else [f"rank {process.rank}"]
    if process.worker:
        details.append("worker")
    return ProcessRow(
        gpu=holding.gpu,
        uuid=holding.mig_uuid or holding.uuid,
        place=str(holding.gpu),
        pid=process.pid,
        name=process.name,
        detail=", ".join(details) or None,
        owner=process.owner,
        job_id=process.job_id,
        memory_bytes=holding.memory_bytes,
        live_bytes=holding.pool_used_bytes,
        cached_bytes=holding.pool_cached_bytes,
        outside_bytes=holding.outside_pools_bytes,
        peak_bytes=holding.peak_bytes,
        growth_bytes_per_minute=holding.growth_bytes_per_minute,
        seconds_until_full=_roughly(holding.seconds_until_full),
        utilization_ratio=holding.utilization_ratio,
        idle_seconds=process.idle_seconds,
        long_idle=idle_after is not None and (process.idle_seconds or 0) >= idle_after,
        host_rss_bytes=process.host_rss_bytes,
    )


def _roughly(seconds: int | None) -> int | None:
    """A forecast of many minutes is not known to the second."""
    return seconds if seconds is None or seconds < 120 else round(seconds / 60) * 60


def _of_client(client: PoolClient, pools: Sequence[Pool]) -> ProcessRow:
    if not pools:
        return ProcessRow(pid=client.pid, name=client.name, owner=client.owner)
    gpu, uuid = pools[0].gpu, pools[0].uuid
    counted = [pool for pool in pools if not pool.within]
    return ProcessRow(
        gpu=gpu,
        uuid=uuid,
        place=str(gpu) if gpu is not None else None if uuid else "host",
        pid=client.pid,
        name=client.name,
        owner=client.owner,
        live_bytes=sum(pool.used_bytes for pool in counted) if counted else None,
        cached_bytes=sum(pool.reserved_bytes - pool.used_bytes for pool in counted) if counted else None,
    )


def _of_pool(pool: Pool) -> PoolRow:
    return PoolRow(
        name=f"{pool.name} in {pool.within}" if pool.within else pool.name,
        memory_bytes=pool.reserved_bytes,
        live_bytes=pool.used_bytes,
        cached_bytes=pool.reserved_bytes - pool.used_bytes,
        peak_bytes=pool.used_peak_bytes,
    )
