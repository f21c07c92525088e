"""The engine's state as the frozen records of a snapshot."""

from collections.abc import Iterator

from gpumemd import __version__, snapshot
from gpumemd.accounting.clients import TrackedClient, TrackedPool
from gpumemd.accounting.engine import Engine
from gpumemd.accounting.joining import outside_pools, place
from gpumemd.accounting.node import FOREIGN_PIDS, NO_LIST
from gpumemd.accounting.tracked import PoolSum, TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.accounting.workloads import WorkloadOnGpu, idle_memory_of, utilization_of
from gpumemd.accounting.xids import meaning_of
from gpumemd.model import Owner
from gpumemd.sampling.readings import remainder, total

_HIDDEN_PIDS = "some processes have no name or owner: the daemon cannot find their PIDs in its /proc"


def take_snapshot(engine: Engine, host: snapshot.Host, store_up: bool) -> snapshot.Snapshot:
    node, ledger = engine.node, Ledger(engine)
    gap = node.gap_microseconds.peak(engine.now.monotonic)
    return snapshot.Snapshot(
        time=engine.now.unix,
        sampled_at=node.sampled_at,
        interval_seconds=engine.options.interval,
        peak_window_seconds=engine.options.peak_window,
        idle_after_seconds=engine.options.idle_after,
        version=__version__,
        simulated=engine.options.simulated,
        nvml_up=node.nvml_up,
        note=node.problem,
        driver_version=node.driver_version,
        store_up=store_up,
        watcher_longest_gap_seconds=None if gap is None else gap / 1e6,
        oom_events_on_unknown_gpus=engine.recorder.ooms_on_unknown_gpus,
        host=host,
        gpus=tuple(map(ledger.gpu, node.gpus)),
        processes=tuple(ledger.processes()),
        workloads=tuple(ledger.workloads()),
        workload_totals=tuple(ledger.workload_totals()),
        allocated_gpus=tuple(ledger.allocated_gpus()),
        last_ooms=tuple(engine.last_ooms),
        clients=tuple(map(ledger.client, engine.registry)),
    )


class Ledger:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._node, self._now = engine, engine.node, engine.now.monotonic
        self._simulated = engine.options.simulated
        self._places: dict[str | None, tuple[int | None, str | None]] = {}

    def _place(self, uuid: str | None) -> tuple[int | None, str | None]:
        return self._places.get(uuid) or self._places.setdefault(uuid, place(self._node, uuid))

    def gpu(self, gpu: TrackedGpu) -> snapshot.Gpu:
        reading = gpu.reading
        return snapshot.Gpu(
            gpu=gpu.index,
            uuid=gpu.uuid,
            name=gpu.name,
            pci_bus_id=gpu.pci_bus_id,
            up=reading is not None,
            note=self._note(gpu),
            unified=bool(reading and reading.unified),
            numa_node=bool(reading and reading.is_numa_node),
            memory=self._memory(gpu),
            sensors=snapshot.Sensors(**reading.sensors) if reading else snapshot.Sensors(),
            mig=tuple(
                snapshot.MigInstance(
                    each.uuid,
                    each.memory and each.memory.capacity,
                    each.memory and each.memory.used,
                    each.profile,
                )
                for each in (reading.mig if reading else ())
            ),
            oom_events=gpu.oom_events,
            xid_events=gpu.xid_events,
            last_xids=tuple(
                snapshot.LastXid(code, *meaning_of(code), time) for code, time in gpu.last_xids.items()
            ),
            allocated_to=gpu.allocated_to,
            simulated=self._simulated,
        )

    def _note(self, gpu: TrackedGpu) -> str | None:
        if not (gpu.reading and gpu.level):
            return gpu.problem or "it has no recent reading"
        if gpu.level.processes is None:
            return NO_LIST
        if all(holding.process.host for holding in gpu.holdings.values()):
            return None
        is_foreign = self._node.pid_match == "foreign"
        return f"processes have no name or owner: {FOREIGN_PIDS}" if is_foreign else _HIDDEN_PIDS

    def _memory(self, gpu: TrackedGpu) -> snapshot.GpuMemory:
        if not (gpu.reading and gpu.level):
            return snapshot.GpuMemory()
        memory, level = gpu.reading.memory, gpu.level
        # A pool can be larger than its process, as managed memory is, and is then no part of the GPU's sum.
        pools = [
            each.pools
            for each in gpu.holdings.values()
            if each.pools and remainder(each.memory.value, each.pools.reserved) is not None
        ]
        live, reserved = sum(each.used for each in pools), sum(each.reserved for each in pools)
        listed = None if level.processes is None else total(level.processes.values())
        return snapshot.GpuMemory(
            capacity_bytes=memory.capacity if memory else None,
            used_bytes=level.used,
            free_bytes=remainder(gpu.usable_bytes, level.used),
            driver_reserved_bytes=memory.driver_reserved if memory else None,
            unattributed_bytes=level.unattributed,
            processes_bytes=listed,
            pool_used_bytes=live if pools else None,
            pool_cached_bytes=reserved - live if pools else None,
            other_bytes=remainder(level.used if listed is None else listed, reserved),
            peak_bytes=gpu.used.peak(self._now),
        )

    def processes(self) -> Iterator[snapshot.Process]:
        shown = (self._process(process) for _, process in sorted(self._node.processes.items()))
        return (process for process in shown if process.gpus)

    def _process(self, process: TrackedProcess) -> snapshot.Process:
        host, idle = process.host, process.idle_seconds
        shared = host.shared if host else None
        holdings = [self._holding(holding) for gpu, holding in process.holdings.items() if gpu.reading]
        return snapshot.Process(
            pid=process.pid,
            name=process.name,
            rank=host.rank if host else None,
            worker=True if host and host.worker else None,
            owner=process.owner,
            job_id=process.tally.job_id,
            started_at=process.tally.started_at,
            idle_seconds=None if idle is None else int(idle),
            gpu_memory_bytes=process.gpu_memory,
            host_rss_bytes=host.rss_bytes if host else None,
            host_pss_bytes=shared.pss_bytes if shared else None,
            host_uss_bytes=shared.uss_bytes if shared else None,
            gpus=tuple(sorted(holdings, key=lambda holding: holding.gpu)),
            simulated=self._simulated,
        )

    def _holding(self, holding: TrackedHolding) -> snapshot.Holding:
        gpu, pools, trend = holding.gpu, holding.pools, holding.growth.trend()
        rate = trend.bytes_per_second if trend else 0
        free = gpu.free_in(holding.mig_uuid) if trend else None
        # Its next peak is as far above its floor as its last one was.
        room = None if free is None else free + (max(pools.reserved - pools.peak_used, 0) if pools else 0)
        return snapshot.Holding(
            gpu=gpu.index,
            uuid=gpu.uuid,
            mig_uuid=holding.mig_uuid,
            memory_bytes=holding.memory.value,
            peak_bytes=holding.memory.peak(self._now),
            utilization_ratio=holding.utilization,
            pool_used_bytes=pools.used if pools else None,
            pool_cached_bytes=pools.reserved - pools.used if pools else None,
            outside_pools_bytes=outside_pools(holding),
            growth_bytes_per_minute=round(60 * rate) if holding.growth.is_known else None,
            seconds_until_full=None if room is None else round(room / rate),
        )

    def workloads(self) -> Iterator[snapshot.Workload]:
        pools: dict[tuple[TrackedGpu | str | None, Owner], PoolSum] = {}
        for client in self._engine.registry:
            for given, own in client.sums.items():
                key = self._node.find_gpu(given) or self._place(given)[1], client.workload
                pools[key] = own.plus(pools.get(key))
        for gpu in self._node.gpus:
            for owner, workload in self._engine.workloads.on(gpu) if gpu.reading else ():
                yield self._workload(gpu, owner, workload, pools.pop((gpu, owner), None))
        for (where, owner), left in pools.items():
            index, uuid = (where.index, where.uuid) if isinstance(where, TrackedGpu) else (None, where)
            yield snapshot.Workload(
                owner, index, uuid, pool_reserved_bytes=left.reserved, pool_used_bytes=left.used
            )

    def _workload(
        self, gpu: TrackedGpu, owner: Owner, workload: WorkloadOnGpu, pools: PoolSum | None
    ) -> snapshot.Workload:
        tally = workload.tally
        idle_bytes, idle_seconds = idle_memory_of(workload.holdings, self._engine.options.idle_after)
        return snapshot.Workload(
            owner,
            gpu.index,
            gpu.uuid,
            memory_bytes=workload.memory.value,
            peak_bytes=workload.memory.peak(self._now),
            utilization_ratio=utilization_of(workload.holdings),
            pool_reserved_bytes=pools.reserved if pools else None,
            pool_used_bytes=pools.used if pools else None,
            idle_memory_bytes=idle_bytes,
            idle_memory_seconds=idle_seconds,
            held_seconds=round(tally.held_seconds, 3),
            busy_seconds=round(tally.busy_seconds, 3) if tally.measured_seconds else None,
            byte_seconds=round(tally.byte_seconds) if workload.memory.peak(self._now) is not None else None,
        )

    def workload_totals(self) -> Iterator[snapshot.WorkloadTotal]:
        on_host: dict[Owner, list[tuple[int | None, int | None]]] = {}
        for job in self._engine.jobs.running.values():
            if job.host.memory_bytes is not None:
                on_host.setdefault(job.tally.owner.workload(), []).append(
                    (job.host.memory_bytes, job.host.limit_bytes)
                )
        idle: dict[Owner, list[float | None]] = {}
        for process in self._node.processes.values():
            idle.setdefault(process.workload, []).append(process.idle_seconds)
        on_gpus = self._engine.workloads.over_all_gpus
        for owner in {**on_gpus, **on_host}:
            jobs, clocks = on_host.get(owner), idle.get(owner, [None])
            yield snapshot.WorkloadTotal(
                owner=owner,
                gpu_memory_peak_bytes=on_gpus[owner].peak(self._now) if owner in on_gpus else None,
                idle_seconds=None if None in clocks else int(min(each or 0 for each in clocks)),
                host_memory_bytes=total(size for size, _ in jobs) if jobs else None,
                host_limit_bytes=total(limit for _, limit in jobs) if jobs else None,
            )

    def allocated_gpus(self) -> Iterator[snapshot.AllocatedGpu]:
        tallies = {job.tally.owner.slurm_job: job.tally for job in self._engine.jobs.running.values()}
        for gpu in self._node.gpus:
            for number in gpu.allocated_to:
                tally = tallies.get(number)
                places = [each for each in tally.places.values() if each.uuid == gpu.uuid] if tally else []
                is_known = places and gpu.reading
                users = (holding.process.owner.slurm_job for holding in gpu.holdings.values())
                yield snapshot.AllocatedGpu(
                    owner=Owner(user=tally.owner.user if tally else None, slurm_job=number),
                    gpu=gpu.index,
                    unused=number not in users if is_known else None,
                    never_used=all(each.peak_bytes == 0 for each in places) if is_known else None,
                )

    def client(self, client: TrackedClient) -> snapshot.PoolClient:
        assert client.report
        return snapshot.PoolClient(
            id=client.id,
            name=client.name,
            pid=client.pid,
            owner=client.owner,
            transport=client.transport,
            allow_trim=client.allow_trim,
            reported_at=client.reported_at,
            pools=tuple(map(self._pool, client.pools.values())),
            counters=dict(client.report.counters.items()),
            problems=tuple(client.report.problems),
            simulated=self._simulated,
        )

    def _pool(self, pool: TrackedPool) -> snapshot.Pool:
        report = pool.report
        gpu, uuid = self._place(report.gpu)
        return snapshot.Pool(
            name=report.name,
            gpu=gpu,
            uuid=uuid,
            within=report.within,
            reserved_bytes=report.reserved_bytes,
            used_bytes=report.used_bytes,
            used_peak_bytes=pool.used.peak(self._now),
            reserved_peak_bytes=pool.reserved.peak(self._now),
            graph_bytes=report.graph_bytes,
            limit_bytes=report.limit_bytes,
            failed_allocations=report.failed_allocations,
            retried_allocations=report.retried_allocations,
        )
