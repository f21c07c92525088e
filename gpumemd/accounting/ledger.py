"""Joins the driver's figures with the clients' pools into the records of a snapshot."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpumemd.accounting.clients import TrackedClient, TrackedPool
from gpumemd.accounting.node import Node
from gpumemd.accounting.tracked import TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.model import (
    Gpu,
    GpuMemory,
    Holding,
    MigInstance,
    Owner,
    Pool,
    PoolClient,
    Process,
    Sensors,
    Workload,
)
from gpumemd.protocol import uuid_key
from gpumemd.sampling.readings import remainder, total

_OTHER_PIDS = (
    "processes have no name or owner: this driver lists the host's PIDs, and the daemon has a PID namespace "
    "of its own"
)
_HIDDEN_PIDS = "some processes have no name or owner: the daemon cannot find their PIDs in its /proc"
_NO_LIST = "the driver does not list this GPU's processes"


@dataclass(slots=True)
class PoolSum:
    reserved: int = 0
    used: int = 0
    limit: int | None = None

    def add(self, pool: TrackedPool) -> None:
        limit = pool.report.limit_bytes
        self.limit = limit if not self.reserved else total([self.limit, limit])
        self.reserved += pool.report.reserved_bytes
        self.used += pool.report.used_bytes


def top_level_device_pools(client: TrackedClient) -> list[TrackedPool]:
    """Only these enter the ledger. A nested pool's memory is counted with its parent's."""
    return [pool for pool in client.pools.values() if pool.report.gpu and not pool.report.within]


def listed_pid(node: Node, client: TrackedClient) -> int | None:
    """The PID under which the driver would list the client, if that is known."""
    return None if node.driver_uses_other_pids else client.pid


def process_of(node: Node, client: TrackedClient) -> TrackedProcess | None:
    """The process that the driver lists under the client's PID, unless that is another one."""
    pid = listed_pid(node, client)
    process = node.processes.get(pid) if pid else None
    if not process:
        return None
    if client.identity:
        return process if client.identity.is_same(process.identity) else None
    # It ended before it could be identified, or /proc hides it.
    return process if not process.identity or client.uid in (None, process.identity.uid) else None


def place(node: Node, uuid: str | None) -> tuple[int | None, str | None]:
    """The GPU's index, if the daemon sees it, and the UUID as the driver spells it."""
    gpu = node.find_gpu(uuid)
    if not (gpu and uuid):
        return None, uuid and ("MIG-" if uuid[:4].upper() == "MIG-" else "GPU-") + uuid_key(uuid)
    is_whole_gpu = uuid == gpu.uuid or uuid_key(uuid) == uuid_key(gpu.uuid or "")
    return gpu.index, gpu.uuid if is_whole_gpu else "MIG-" + uuid_key(uuid)


class Ledger:
    def __init__(self, node: Node, clients: Iterable[TrackedClient], now: float, simulated: bool) -> None:
        self._node, self._clients, self._now, self._simulated = node, list(clients), now, simulated
        self.pools_of_holding: dict[TrackedHolding, PoolSum] = {}
        self._pools_of_workload: dict[tuple[TrackedGpu | str | None, Owner], PoolSum] = {}
        self._holdings: dict[TrackedHolding, Holding] = {}
        for client in self._clients:
            self._enter_pools(client)

    def _enter_pools(self, client: TrackedClient) -> None:
        process = process_of(self._node, client)
        workload = client.identity.workload if client.identity else client.owner.workload()
        for pool in top_level_device_pools(client):
            gpu = self._node.find_gpu(pool.report.gpu)
            where = gpu or place(self._node, pool.report.gpu)[1]
            self._pools_of_workload.setdefault((where, workload), PoolSum()).add(pool)
            if process and gpu and (holding := process.holdings.get(gpu)):
                self.pools_of_holding.setdefault(holding, PoolSum()).add(pool)

    def _holding(self, gpu: TrackedGpu, tracked: TrackedHolding) -> Holding:
        if known := self._holdings.get(tracked):
            return known
        assert gpu.reading
        pid, size, pools = tracked.process.pid, tracked.memory.value, self.pools_of_holding.get(tracked)
        self._holdings[tracked] = holding = Holding(
            gpu=gpu.index,
            uuid=gpu.uuid,
            mig_uuid=next((instance.uuid for instance in gpu.reading.mig if pid in instance.pids), None),
            memory_bytes=size,
            peak_bytes=tracked.memory.peak(self._now),
            utilization_ratio=gpu.reading.utilization.get(pid),
            pool_used_bytes=pools.used if pools else None,
            pool_cached_bytes=pools.reserved - pools.used if pools else None,
            outside_pools_bytes=remainder(size, pools.reserved) if pools else None,
        )
        return holding

    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(map(self._gpu, self._node.gpus))

    def _gpu(self, gpu: TrackedGpu) -> Gpu:
        reading = gpu.reading
        return Gpu(
            gpu=gpu.index,
            uuid=gpu.uuid,
            name=gpu.name,
            pci_bus_id=gpu.pci_bus_id,
            up=reading is not None,
            note=self._note(gpu),
            unified=bool(reading and reading.unified),
            memory=self._memory(gpu),
            sensors=Sensors(**reading.sensors) if reading else Sensors(),
            mig=tuple(
                MigInstance(uuid, *((memory.capacity, memory.used) if memory else (None, None)))
                for uuid, memory, _ in (reading.mig if reading else ())
            ),
            oom_events=gpu.oom_events,
            xid_events=gpu.xid_events,
            simulated=self._simulated,
        )

    def _note(self, gpu: TrackedGpu) -> str | None:
        if not (gpu.reading and gpu.level):
            return gpu.problem or "it has no recent reading"
        if gpu.level.processes is None:
            return _NO_LIST
        if not all(holding.process.identity for holding in gpu.holdings.values()):
            return _OTHER_PIDS if self._node.driver_uses_other_pids else _HIDDEN_PIDS
        return None

    def _memory(self, gpu: TrackedGpu) -> GpuMemory:
        if not (gpu.reading and gpu.level):
            return GpuMemory()
        memory, level = gpu.reading.memory, gpu.level
        holdings = (self._holding(gpu, tracked) for tracked in gpu.holdings.values())
        split = [holding for holding in holdings if holding.outside_pools_bytes is not None]
        in_processes = None if level.processes is None else total(level.processes.values())
        if in_processes is None and level.used is not None:
            listed_or_not = remainder(level.used, level.unattributed or 0)
        else:
            listed_or_not = in_processes
        pooled = sum((each.pool_used_bytes or 0) + (each.pool_cached_bytes or 0) for each in split)
        return GpuMemory(
            other_bytes=remainder(listed_or_not, pooled),
            capacity_bytes=memory.capacity if memory else None,
            used_bytes=level.used,
            free_bytes=remainder(gpu.usable_bytes, level.used),
            driver_reserved_bytes=memory.driver_reserved if memory else None,
            unattributed_bytes=level.unattributed,
            processes_bytes=None if level.processes is None else total(level.processes.values()),
            pool_used_bytes=total(holding.pool_used_bytes for holding in split) if split else None,
            pool_cached_bytes=total(holding.pool_cached_bytes for holding in split) if split else None,
            peak_bytes=gpu.used.peak(self._now),
        )

    def processes(self) -> tuple[Process, ...]:
        shown = (self._process(process) for _, process in sorted(self._node.processes.items()))
        return tuple(process for process in shown if process.gpus)

    def _process(self, process: TrackedProcess) -> Process:
        holdings = [self._holding(gpu, tracked) for gpu, tracked in process.holdings.items() if gpu.reading]
        return Process(
            pid=process.pid,
            name=process.name,
            owner=process.owner,
            started_at=process.identity.started_at if process.identity else None,
            gpu_memory_bytes=process.gpu_memory,
            host_rss_bytes=process.rss,
            host_pss_bytes=process.shared.pss_bytes if process.shared else None,
            host_uss_bytes=process.shared.uss_bytes if process.shared else None,
            gpus=tuple(sorted(holdings, key=lambda holding: holding.gpu)),
            simulated=self._simulated,
        )

    def workloads(self) -> tuple[Workload, ...]:
        pools_left = dict(self._pools_of_workload)
        workloads = []
        for gpu in self._node.gpus:
            if not gpu.reading:
                continue
            members = gpu.members()
            for owner, memory in gpu.workloads.items():
                ratios = [gpu.reading.utilization.get(each.process.pid) for each in members.get(owner, ())]
                known = [ratio for ratio in ratios if ratio is not None]
                utilization = min(round(sum(known), 4), 1.0) if known and len(known) == len(ratios) else None
                pools = pools_left.pop((gpu, owner), None)
                figures = memory.value, memory.peak(self._now), utilization
                pool_figures = (pools.reserved, pools.used) if pools else (None, None)
                workloads.append(Workload(owner, gpu.index, gpu.uuid, *figures, *pool_figures))
        for (where, owner), pools in pools_left.items():
            index, uuid = (where.index, where.uuid) if isinstance(where, TrackedGpu) else (None, where)
            workloads.append(
                Workload(owner, index, uuid, pool_reserved_bytes=pools.reserved, pool_used_bytes=pools.used)
            )
        return tuple(workloads)

    def clients(self) -> tuple[PoolClient, ...]:
        return tuple(
            PoolClient(
                id=client.id,
                name=client.name,
                pid=client.pid,
                owner=client.owner,
                transport="socket" if client.line else "http",
                allow_trim=client.allow_trim,
                reported_at=client.reported_at,
                pools=tuple(map(self._pool, client.pools.values())),
                counters=dict(client.report.counters.items()) if client.report else {},
                simulated=self._simulated,
            )
            for client in self._clients
        )

    def _pool(self, pool: TrackedPool) -> Pool:
        report = pool.report
        gpu, uuid = place(self._node, report.gpu)
        return Pool(
            name=report.name,
            gpu=gpu,
            uuid=uuid,
            within=report.within,
            reserved_bytes=report.reserved_bytes,
            used_bytes=report.used_bytes,
            used_peak_bytes=pool.used.peak(self._now),
            limit_bytes=report.limit_bytes,
            failed_allocations=report.failed_allocations,
            retried_allocations=report.retried_allocations,
        )
