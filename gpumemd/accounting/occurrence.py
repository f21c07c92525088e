"""What is known at once when something goes wrong, whatever its source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpumemd.accounting.clients import TrackedClient, dated
from gpumemd.accounting.clock import Now
from gpumemd.accounting.growth import Trend
from gpumemd.accounting.joining import could_be, place, pools_on, process_of
from gpumemd.accounting.node import Node
from gpumemd.accounting.tracked import Moment, PoolSum, TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.model import Holder, IncidentKind
from gpumemd.sampling.host.records import HostProcess

if TYPE_CHECKING:
    from gpumemd.reports import OomReport

_FRAMEWORKS = ("pytorch", "jax", "cupy", "rmm")


@dataclass(kw_only=True)
class Occurrence:
    """`at` is monotonic. The victim is a `client` that reported, or a `process` that ended."""

    kind: IncidentKind
    gpu: TrackedGpu | None
    uuid: str | None
    mig_uuid: str | None = None
    at: float
    noticed_at: float
    victim: Holder | None = None
    host: HostProcess | None = None
    client: TrackedClient | None = None
    process: TrackedProcess | None = None
    report: OomReport | None = None
    own_pools: PoolSum | None = None
    trend: Trend | None = None
    framework: str | None = None
    xid: int | None = None
    reason: str | None = None
    moment: Moment | None = None
    pools: dict[TrackedHolding, tuple[int, PoolSum]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Noted now, with the size that they go with, since a client that dies takes its pools along.
        for holding in self.gpu.holdings.values() if self.gpu else ():
            if holding.pools and holding.matched and holding.matched[1] == holding.pools.reserved:
                self.pools[holding] = holding.matched[0], holding.pools

    def victim_in(self, node: Node, moment: Moment) -> TrackedHolding | None:
        holding = moment.holdings.get(self.victim.pid or 0) if self.victim else None
        if holding and self.client:
            return holding if could_be(node, self.client, holding.process) else None
        return holding if holding and holding.process is self.process else None


def of_failed_allocation(node: Node, client: TrackedClient, report: OomReport, now: Now) -> Occurrence:
    gpu = node.find_gpu(report.gpu) if report.gpu else _only_gpu_of(node, client)
    uuid = gpu.uuid if gpu else place(node, report.gpu)[1]
    if gpu:
        pools = pools_on(node, client, gpu)
    else:
        there = [own for key, own in client.sums.items() if uuid in (None, place(node, key)[1])]
        pools = there[0] if len(there) == 1 else None
    named = (report.gpu, *(key for key in client.sums if node.find_gpu(key) is gpu))
    instance = next(filter(None, map(gpu.instance, named)), None) if gpu else None
    process = process_of(node, client)
    holding = process.holdings.get(gpu) if process and gpu else None
    victim = Holder(
        pid=client.pid,
        name=client.name,
        rank=client.host.rank if client.host else None,
        owner=client.owner,
        role="victim",
        pool_reserved_bytes=pools.reserved if pools else None,
        pool_used_bytes=pools.used if pools else None,
        pool_limit_bytes=report.limit_bytes or (pools.limit if pools else None),
    )
    return Occurrence(
        kind="oom",
        gpu=gpu,
        uuid=uuid,
        mig_uuid=instance.uuid if instance else None,
        at=dated(report.at, now.monotonic) or now.monotonic,
        noticed_at=now.monotonic,
        victim=victim,
        host=client.host,
        client=client,
        report=report,
        own_pools=pools,
        trend=holding.growth.trend() if holding else None,
        framework=report.framework or next((name for name, _ in client.pools if name in _FRAMEWORKS), None),
    )


def of_exit(holding: TrackedHolding, moment: Moment, when: float, now: Now) -> Occurrence:
    process, gpu = holding.process, holding.gpu
    rank = process.host.rank if process.host else None
    return Occurrence(
        kind="suspected_oom",
        gpu=gpu,
        uuid=gpu.uuid,
        mig_uuid=holding.mig_uuid,
        at=when,
        noticed_at=now.monotonic,
        victim=Holder(pid=process.pid, name=process.name, rank=rank, owner=process.owner, role="victim"),
        host=process.host,
        process=process,
        trend=holding.growth.trend(),
        moment=moment,
    )


def _only_gpu_of(node: Node, client: TrackedClient) -> TrackedGpu | None:
    process = process_of(node, client)
    gpus = (
        list(process.holdings)
        if process
        else list({node.find_gpu(uuid) for uuid in client.sums}) or node.gpus
    )
    return gpus[0] if len(gpus) == 1 else None
