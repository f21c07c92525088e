"""Pairs the records of a snapshot with their labels, and applies the cap on per-PID series."""

from collections.abc import Iterator

from gpumemd.model import LastOom, Owner
from gpumemd.snapshot import (
    AllocatedGpu,
    Gpu,
    Holding,
    LastXid,
    MigInstance,
    Pool,
    PoolClient,
    Process,
    Snapshot,
    Workload,
    WorkloadTotal,
)

Labels = dict[str, str]


def _known(**labels: object) -> Labels:
    return {name: str(value) for name, value in labels.items() if value is not None}


def _of_owner(owner: Owner) -> Labels:
    return _known(
        user=owner.user,
        container_id=owner.container_id,
        namespace=owner.namespace,
        pod=owner.pod,
        container=owner.container,
        slurm_job=owner.slurm_job,
    )


class Scopes:
    def __init__(self, snapshot: Snapshot, max_pids: int) -> None:
        self._snapshot = snapshot
        self._gpus = [(_known(gpu=gpu.gpu, uuid=gpu.uuid), gpu) for gpu in snapshot.gpus]
        self._live_uuids = {gpu.uuid for gpu in snapshot.gpus if gpu.up}

        # Those that hold the most are kept.
        weights = {client.pid: 0 for client in snapshot.clients if client.pid}
        for process in snapshot.processes:
            weights[process.pid] = sum(holding.peak_bytes or 0 for holding in process.gpus)
        kept = set(sorted(weights, key=weights.__getitem__, reverse=True)[:max_pids])
        self._omitted = len(weights) - len(kept)
        self._processes = [(str(each.pid), each) for each in snapshot.processes if each.pid in kept]
        self._clients = [each for each in snapshot.clients if each.pid is None or each.pid in kept]

    def _where(self, gpu: int | None, uuid: str | None) -> Labels:
        """The index says it all for a whole GPU that is being read."""
        return {"gpu": str(gpu)} if uuid in self._live_uuids else _known(gpu=gpu, uuid=uuid)

    def node(self) -> Iterator[tuple[Labels, Snapshot]]:
        yield {}, self._snapshot

    def cap(self) -> Iterator[tuple[Labels, int]]:
        yield {}, self._omitted

    def build(self) -> Iterator[tuple[Labels, None]]:
        yield _known(version=self._snapshot.version, driver_version=self._snapshot.driver_version), None

    def gpus(self) -> Iterator[tuple[Labels, Gpu]]:
        return iter(self._gpus)

    def gpu_info(self) -> Iterator[tuple[Labels, None]]:
        for labels, gpu in self._gpus:
            traits = {"unified": gpu.unified, "numa_node": gpu.numa_node}
            true_ones = {name: "true" for name, is_true in traits.items() if is_true}
            yield labels | _known(name=gpu.name, pci_bus_id=gpu.pci_bus_id) | true_ones, None

    def last_xids(self) -> Iterator[tuple[Labels, LastXid]]:
        for labels, gpu in self._gpus:
            for xid in gpu.last_xids:
                yield labels | _known(code=xid.code, kind=xid.kind, meaning=xid.meaning), xid

    def ooms(self) -> Iterator[tuple[Labels, int]]:
        yield from ((labels, gpu.oom_events) for labels, gpu in self._gpus)
        snapshot = self._snapshot
        unseen = any(workload.gpu is None for workload in snapshot.workloads)
        if snapshot.oom_events_on_unknown_gpus or unseen or not self._gpus:
            yield {}, snapshot.oom_events_on_unknown_gpus

    def mig(self) -> Iterator[tuple[Labels, MigInstance]]:
        return ((labels | {"mig_uuid": each.uuid}, each) for labels, gpu in self._gpus for each in gpu.mig)

    def mig_info(self) -> Iterator[tuple[Labels, None]]:
        return ((labels | _known(profile=instance.profile), None) for labels, instance in self.mig())

    def workloads(self) -> Iterator[tuple[Labels, Workload]]:
        for workload in self._snapshot.workloads:
            yield self._where(workload.gpu, workload.uuid) | _of_owner(workload.owner), workload

    def workload_totals(self) -> Iterator[tuple[Labels, WorkloadTotal]]:
        return ((_of_owner(total.owner), total) for total in self._snapshot.workload_totals)

    def allocated_gpus(self) -> Iterator[tuple[Labels, AllocatedGpu]]:
        return (
            (_known(gpu=each.gpu) | _of_owner(each.owner), each) for each in self._snapshot.allocated_gpus
        )

    def last_ooms(self) -> Iterator[tuple[Labels, LastOom]]:
        for oom in self._snapshot.last_ooms:
            yield _known(gpu=oom.gpu, cause=oom.cause, outcome=oom.outcome) | _of_owner(oom.owner), oom

    def process_info(self) -> Iterator[tuple[Labels, None]]:
        return (
            (_known(pid=pid, name=each.name) | _of_owner(each.owner), None) for pid, each in self._processes
        )

    def processes(self) -> Iterator[tuple[Labels, Process]]:
        return (({"pid": pid}, process) for pid, process in self._processes)

    def holdings(self) -> Iterator[tuple[Labels, Holding]]:
        for pid, process in self._processes:
            for holding in process.gpus:
                labels = {"gpu": str(holding.gpu), "pid": pid}
                yield labels | {"mig_uuid": holding.mig_uuid} if holding.mig_uuid else labels, holding

    def clients(self) -> Iterator[tuple[Labels, PoolClient]]:
        return (({"client": client.name, "client_id": client.id}, client) for client in self._clients)

    def pools(self) -> Iterator[tuple[Labels, Pool]]:
        for labels, client in self.clients():
            for pool in client.pools:
                own = _known(pool=pool.name, pid=client.pid, within=pool.within)
                yield labels | own | self._where(pool.gpu, pool.uuid), pool
