"""The engine on a test bench: made-up readings and a made-up clock, so hours pass in milliseconds."""

import itertools
import json
from collections import defaultdict

from gpumemd import reports
from gpumemd.accounting.clients import TrackedClient
from gpumemd.accounting.clock import Now
from gpumemd.accounting.engine import Engine
from gpumemd.accounting.ledger import take_snapshot
from gpumemd.accounting.options import EngineOptions
from gpumemd.model import Owner
from gpumemd.sampling import readings
from gpumemd.sampling.host.records import HostJob, HostProcess
from gpumemd.snapshot import Host
from gpumemd.units import GIB

TICK = 0.02
_pids = itertools.count(100)


def gib(size):
    return int(size * GIB)


class BenchNode:
    """GPU `i` has the UUID `GPU-i`. `instances` gives GPU 0 MIG instances `MIG-i` of these capacities."""

    def __init__(self, capacity=80 * GIB, gpus=1, hidden=0, instances=(), clock=10_000.0, **options):
        self.capacity, self.hidden, self.instances, self.clock = capacity, hidden, instances, clock
        self.parent_is_readable, self.is_numa_node = True, False
        self.sizes = [{} for _ in range(gpus)]
        self.busy, self.instance_of = defaultdict(float), {}
        self.processes, self.clients = {}, {}
        self.incidents_by_id, self.exits, self.ended_jobs = {}, [], []
        self.engine = Engine(EngineOptions(interval=1, peak_window=120, **options), self._now())
        self.apply(readings.DriverStarted("580"))
        for index in range(gpus):
            self.apply(readings.GpuOpened(index, f"GPU-{index}", None, None))

    def _now(self):
        return Now(self.clock, self.clock + 1.8e9)

    def apply(self, message):
        self.engine.now = self._now()
        found = {
            pid: self.processes[pid] for pid in self.engine.node.strangers(message) if pid in self.processes
        }
        self.engine.node.apply(message, found, self.engine.now)

    def start(self, name, job=None, owner=None, instance=None, **fields):
        """`job` is another process, whose job it joins."""
        pid, owner = next(_pids), owner or Owner(user=name)
        process = HostProcess(
            pid=pid,
            key=str(pid),
            started=self.clock,
            name=name,
            uid=1000,
            owner=owner,
            workload=owner.workload(),
            **fields,
        )
        process.job = job.job if job else HostJob(str(pid), can_resume=bool(owner.slurm_job))
        self.processes[pid] = process.job.members[pid] = process
        self.instance_of[pid] = instance
        return process

    def _level(self, gpu):
        sizes = dict(self.sizes[gpu])
        used = sum(sizes.values()) + self.hidden if self.parent_is_readable else None
        return readings.Level(f"GPU-{gpu}", self.clock, used, sizes, None if used is None else self.hidden)

    def show(self, sizes, gpu=0):
        self.sizes[gpu] = {process.pid: size for process, size in sizes.items()}
        self.hold(None, None, gpu)

    def hold(self, process, size, gpu=0):
        self.clock += TICK
        if size is not None:
            self.sizes[gpu][process.pid] = size
        self.apply(readings.Levels([self._level(gpu)]))

    def end(self, process, status=None):
        for gpu, sizes in enumerate(self.sizes):
            if sizes.pop(process.pid, None) is not None:
                self.hold(None, None, gpu)
        process.ended, process.exit_status = True, status
        del process.job.members[process.pid]
        process.job.ended = not process.job.members
        if client := self.clients.get(process.pid):
            self.engine.registry.remove(client, self.engine.now)

    def report(self, process, **fields):
        """As on the socket."""
        self.engine.now = self._now()
        client = self.clients.setdefault(
            process.pid, TrackedClient(f"socket:{process.pid}", "socket", 1000, Owner())
        )
        client.pid, client.host = process.pid, process
        message = reports.parse(reports.SocketMessage, json.dumps(fields).encode())
        self.engine.registry.update(client, message, self.engine.now)
        if message.ending:
            client.note_ending(message.ending, message.at, self.clock)

    def _reading(self, gpu):
        level, mig = self._level(gpu), []
        for number, capacity in enumerate(self.instances if gpu == 0 else ()):
            pids = [pid for pid in level.processes if self.instance_of[pid] == number]
            used = sum(level.processes[pid] for pid in pids)
            mig.append(
                readings.MigReading(
                    f"MIG-{number}", readings.Memory(capacity, used, capacity - used, 0), pids
                )
            )
        memory = (
            None
            if level.used is None
            else readings.Memory(self.capacity, level.used, self.capacity - level.used, 0)
        )
        busy = {
            pid: self.busy[pid, gpu] for pid in level.processes if not mig and self.busy[pid, gpu] is not None
        }
        return readings.GpuReading(level, memory, False, {}, busy, {}, mig, self.is_numa_node)

    def run(self, seconds):
        """Takes a sample each second, and returns the last snapshot."""
        for _ in range(seconds):
            self.clock += 1
            self.apply(readings.Sample([*map(self._reading, range(len(self.sizes)))], self.clock, TICK))
            self.engine.refresh({})
            records = self.engine.take_records()
            self.incidents_by_id |= {incident.id: incident for incident in records.incidents}
            self.exits += records.exits
            self.ended_jobs += records.jobs
        return take_snapshot(self.engine, Host(1, 1), store_up=True)

    @property
    def incidents(self):
        return sorted(self.incidents_by_id.values(), key=lambda incident: incident.time)
