"""Joins a snapshot's processes and pools into the rows of one table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpumemd.model import Owner, Pool, PoolClient, Snapshot


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """A process on one GPU, or a client's pools in a place where the driver lists no process for them."""

    gpu: int | None
    uuid: str | None
    pid: int | None
    name: str | None
    owner: Owner
    live: int | None
    cached: int | None
    pools: Sequence[Pool]
    memory: int | None = None
    outside: int | None = None
    peak: int | None = None
    utilization: float | None = None
    host_rss: int | None = None


def rows_of(snapshot: Snapshot) -> list[Row]:
    """By GPU, then GPUs that the daemon cannot see, then the host; the largest first in each."""
    joined: dict[tuple[int | None, int | None], list[Pool]] = {
        (process.pid, holding.gpu): []
        for process in snapshot.processes
        for holding in process.gpus
        if holding.pool_used_bytes is not None  # Else a client with this PID is not this process.
    }
    rows = []
    for client in snapshot.clients:
        apart: dict[tuple[int | None, str | None], list[Pool]] = defaultdict(list)
        for pool in client.pools:
            if (client.pid, pool.gpu) in joined:
                joined[client.pid, pool.gpu].append(pool)
            else:
                apart[pool.gpu, pool.uuid].append(pool)
        rows += [_of_client(client, pools) for pools in apart.values()]
    rows += [
        Row(
            gpu=holding.gpu,
            uuid=holding.mig_uuid or holding.uuid,
            pid=process.pid,
            name=process.name,
            owner=process.owner,
            live=holding.pool_used_bytes,
            cached=holding.pool_cached_bytes,
            pools=joined.get((process.pid, holding.gpu), ()),
            memory=holding.memory_bytes,
            outside=holding.outside_pools_bytes,
            peak=holding.peak_bytes,
            utilization=holding.utilization_ratio,
            host_rss=process.host_rss_bytes,
        )
        for process in snapshot.processes
        for holding in process.gpus
    ]
    return sorted(rows, key=lambda row: (row.gpu is None, row.gpu or 0, not row.uuid, -(row.memory or 0)))


def _of_client(client: PoolClient, pools: Sequence[Pool]) -> Row:
    counted = [pool for pool in pools if not pool.within]
    return Row(
        gpu=pools[0].gpu,
        uuid=pools[0].uuid,
        pid=client.pid,
        name=client.name,
        owner=client.owner,
        live=sum(pool.used_bytes for pool in counted) if counted else None,
        cached=sum(pool.reserved_bytes - pool.used_bytes for pool in counted) if counted else None,
        pools=pools,
    )
