"""The flight recorder: notices exits and incidents, and hands them to the store."""

import logging
import time
from collections.abc import Hashable, Iterable
from dataclasses import replace

from gpumemd.accounting.clients import Registry, TrackedClient
from gpumemd.accounting.history import History
from gpumemd.accounting.incidents import LOOKBACK_SECONDS, Event, make_incident, unix_time
from gpumemd.accounting.ledger import Ledger, PoolSum, listed_pid, place, process_of, top_level_device_pools
from gpumemd.accounting.node import RECENT_SECONDS, Node
from gpumemd.accounting.tracked import Moment, TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.daemon.storage.store import Store
from gpumemd.model import Exit, Holder, Incident
from gpumemd.ratelimit import RateLimit
from gpumemd.reports import OomReport

log = logging.getLogger(__name__)

NEARLY_FULL = 0.95
REPEAT_SECONDS = 60.0
_SETTLE_SECONDS = 0.05  # What filled the GPU just before a failure is seen at the watcher's next tick.
_LONGEST_WAIT_SECONDS = 3.0


def _fullest(moments: Iterable[Moment]) -> Moment | None:
    return max(moments, key=lambda moment: moment.level.used or 0, default=None)


class Recorder:
    def __init__(
        self, node: Node, registry: Registry, history: History, store: Store, simulated: bool
    ) -> None:
        self._node, self._registry, self._history, self._store = node, registry, history, store
        self._simulated = simulated
        self.ooms_on_unknown_gpus = 0
        self._waiting: dict[Hashable, Event] = {}  # For the watcher's account of their moment.
        self._open: dict[Hashable, tuple[float, Incident]] = {}  # A repeat is counted with these.
        self._changed: set[Hashable] = set()
        self._exits: list[Exit] = []
        self._explained_at: dict[int | None, float] = {}  # Victims and culprits, whose ends are no news.
        self._budgets: dict[int | None, RateLimit] = {}

    def oom(self, client: TrackedClient, oom: OomReport) -> None:
        now = time.monotonic()
        gpu = self._node.find_gpu(oom.gpu) if oom.gpu else self._only_gpu_of(client)
        if gpu:
            gpu.oom_events += oom.count
        else:
            self.ooms_on_unknown_gpus += oom.count
        self._explained_at[client.pid] = now
        key: Hashable = ("oom", client.pid or client.id, gpu)
        if self._count_repeat(key, oom.count, now):
            return
        # A user whose new processes fail by the hundred gets them counted with one incident.
        if not self._budgets.setdefault(client.uid, RateLimit(per_second=0.5, burst=32)).allow():
            key = ("ooms of user", client.uid, gpu)
            if self._count_repeat(key, oom.count, now):
                return
        uuid = gpu.uuid if gpu else place(self._node, oom.gpu)[1]
        event = Event(kind="oom", gpu=gpu, uuid=uuid, at=now, count=oom.count, requested=oom.requested_bytes)
        event.subject = self._victim(client, gpu, uuid, oom.limit_bytes)
        event.listed_pid = listed_pid(self._node, client)
        self._await_evidence(key, event)

    def _victim(
        self, client: TrackedClient, gpu: TrackedGpu | None, uuid: str | None, limit: int | None
    ) -> Holder:
        """The client as it describes itself, with its pools on the GPU where it failed."""
        own, has_pools = PoolSum(), False
        for pool in top_level_device_pools(client):
            index, pool_uuid = place(self._node, pool.report.gpu)
            is_there = index == gpu.index if gpu else uuid in (None, pool_uuid)
            if is_there:
                own.add(pool)
                has_pools = True
        return Holder(
            pid=client.pid,
            name=client.name,
            owner=client.owner,
            pool_reserved_bytes=own.reserved if has_pools else None,
            pool_used_bytes=own.used if has_pools else None,
            pool_limit_bytes=limit or own.limit,
        )

    def _only_gpu_of(self, client: TrackedClient) -> TrackedGpu | None:
        process = process_of(self._node, client)
        gpus = list(process.holdings) if process else self._node.gpus
        return gpus[0] if len(gpus) == 1 else None

    def holding_ended(self, gpu: TrackedGpu, holding: TrackedHolding, when: float) -> None:
        process = holding.process
        if not (gpu.usable_bytes and gpu.level) or process.pid in self._explained_at:
            return
        moments = gpu.moments_between(when - RECENT_SECONDS, when)
        moment = _fullest(moment for moment in moments if moment.holdings.get(process.pid) is holding)
        if not moment or (moment.level.used or 0) < NEARLY_FULL * gpu.usable_bytes:
            return
        event = Event(kind="suspected_oom", gpu=gpu, uuid=gpu.uuid, at=when, moment=moment)
        event.subject = Holder(pid=process.pid, name=process.name, owner=process.owner)
        event.listed_pid = process.pid
        self._record(("suspected_oom", process.workload, process.name, gpu), event)

    def xid(self, gpu: TrackedGpu, code: int) -> None:
        event = Event(kind="xid", gpu=gpu, uuid=gpu.uuid, at=time.monotonic(), xid=code)
        self._record(("xid", gpu, code), event)

    def gpu_lost(self, gpu: TrackedGpu, reason: str) -> None:
        now, last = time.monotonic(), gpu.recent[-1] if gpu.recent else None
        event = Event(kind="gpu_lost", gpu=gpu, uuid=gpu.uuid, at=now, reason=reason, moment=last)
        self._record(("gpu_lost", gpu), event)

    def process_ended(self, process: TrackedProcess, when: float) -> None:
        mean = process.mean_utilization
        self._exits.append(
            Exit(
                pid=process.pid,
                name=process.name,
                owner=process.owner,
                gpus=tuple(sorted(process.gpus_used)),
                started_at=process.identity.started_at if process.identity else None,
                first_seen_at=round(process.first_seen_at, 3),
                ended_at=max(unix_time(when), round(process.first_seen_at, 3)),
                peak_gpu_bytes=process.peak_gpu,
                peak_host_bytes=process.peak_host,
                mean_utilization_ratio=None if mean is None else round(mean, 4),
                simulated=self._simulated,
            )
        )

    def _record(self, key: Hashable, event: Event) -> None:
        if not self._count_repeat(key, event.count, event.at):
            self._await_evidence(key, event)

    def _count_repeat(self, key: Hashable, count: int, now: float) -> bool:
        if waiting := self._waiting.get(key):
            waiting.count += count
        elif key in self._open:
            _, incident = self._open[key]
            self._open[key] = now, replace(incident, count=incident.count + count, last_time=unix_time(now))
            self._changed.add(key)
        else:
            return False
        return True

    def _await_evidence(self, key: Hashable, event: Event) -> None:
        # Pools are noted now, since a client that dies takes them along.
        event.pools = Ledger(self._node, self._registry, event.at, self._simulated).pools_of_holding
        self._waiting[key] = event

    def flush(self, now: float, final: bool = False) -> None:
        """Once a sample: store what is new."""
        for key, event in list(self._waiting.items()):
            gpu = event.gpu
            unseen = gpu and gpu.reading and (gpu.last_look or 0) < event.at + _SETTLE_SECONDS
            if final or not unseen or now > event.at + _LONGEST_WAIT_SECONDS:
                self._open_incident(key, self._waiting.pop(key))
        self._store.save([self._open[key][1] for key in self._changed], self._exits)
        self._changed, self._exits = set(), []
        horizon = now - REPEAT_SECONDS
        self._open = {key: entry for key, entry in self._open.items() if entry[0] > horizon}
        live = self._node.processes
        self._explained_at = {
            pid: at for pid, at in self._explained_at.items() if at > horizon or pid in live
        }

    def _open_incident(self, key: Hashable, event: Event) -> None:
        incident = self._complete(event)
        if incident.inferred and incident.pid in self._explained_at:  # By a report that was still waiting.
            return
        if incident.kind == "oom":
            self._explained_at[incident.culprit_pid] = event.at
        log.warning("incident %s: %a", incident.id, incident.verdict)
        self._open[key] = event.at, incident
        self._changed.add(key)

    def _complete(self, event: Event) -> Incident:
        gpu = event.gpu
        if gpu and gpu.level and not event.moment:
            next_look = event.at + max(_SETTLE_SECONDS, gpu.longest_gap)
            around = gpu.moments_between(event.at - _SETTLE_SECONDS, next_look)
            event.moment = _fullest(around)
        traces = (
            labelled
            for labelled in self._history.traces(self._node, self._registry)
            if (labelled.label.gpu == gpu.index if gpu else event.uuid and labelled.label.uuid == event.uuid)
        )
        timeline = tuple(self._history.series(traces, event.at, LOOKBACK_SECONDS + 1))
        return make_incident(event, timeline, self._simulated)
