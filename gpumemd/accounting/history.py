"""The last 15 minutes, read from the traces of what is live and of what has ended."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gpumemd.accounting.clients import Registry, TrackedClient, TrackedPool
from gpumemd.accounting.clock import Now
from gpumemd.accounting.joining import place
from gpumemd.accounting.node import Node
from gpumemd.accounting.occurrence import Occurrence
from gpumemd.accounting.scene import LOOKBACK_SECONDS, Scene
from gpumemd.accounting.series import HISTORY_SECONDS, Trace
from gpumemd.accounting.tracked import TrackedGpu, TrackedHolding
from gpumemd.model import Series

MOST_ENDED_SERIES = 1000
MOST_PROCESSES_IN_TIMELINE = 32
MOST_POOLS_IN_TIMELINE = 16


class Labelled(NamedTuple):
    """A trace, and a series without points that says what it is."""

    label: Series
    trace: Trace


class History:
    def __init__(self, node: Node, registry: Registry, simulated: bool) -> None:
        self._node, self._registry, self._simulated = node, registry, simulated
        # Apart, so that a client that keeps renaming its pools cannot push processes out.
        self._ended_holdings: deque[tuple[float, TrackedGpu, Labelled]] = deque(maxlen=MOST_ENDED_SERIES)
        self._ended_pools: deque[tuple[float, TrackedClient, TrackedPool]] = deque(
            maxlen=MOST_ENDED_SERIES // 2
        )

    def keep_holding(self, holding: TrackedHolding, when: float) -> None:
        self._ended_holdings.append((when, holding.gpu, _of_holding(holding)))

    def keep_pool(self, client: TrackedClient, pool: TrackedPool, when: float) -> None:
        self._ended_pools.append((when, client, pool))

    def expire(self, now: float) -> None:
        for ended in (self._ended_holdings, self._ended_pools):
            while ended and ended[0][0] < now - HISTORY_SECONDS:
                ended.popleft()

    def traces(self, with_pools: bool) -> Iterator[Labelled]:
        """Those that exist at the call. The engine may go on while they are read."""
        live = [_of_gpu(gpu) for gpu in self._node.gpus]
        live += [_of_holding(holding) for gpu in self._node.gpus for holding in gpu.holdings.values()]
        live += [labelled for _, _, labelled in self._ended_holdings]
        pools = (
            [(client, pool) for client in self._registry for pool in client.pools.values()]
            if with_pools
            else []
        )
        pools += [(client, pool) for _, client, pool in self._ended_pools] if with_pools else []
        return itertools.chain(live, itertools.chain.from_iterable(itertools.starmap(self._of_pool, pools)))

    def timeline(self, occurrence: Occurrence, scene: Scene, now: Now) -> tuple[Series, ...]:
        """The minute before: the GPU, the victim and the largest holders, and their pools."""
        gpu = occurrence.gpu
        holdings = sorted(
            filter(None, scene.holders),
            key=lambda each: (each is not scene.victim, -(scene.holders[each].memory_bytes or 0)),
        )[:MOST_PROCESSES_IN_TIMELINE]
        traces = [*map(_of_gpu, filter(None, [gpu])), *map(_of_holding, holdings)]
        shown = {id(labelled.trace) for labelled in traces}
        ended = (
            each
            for _, where, each in reversed(self._ended_holdings)
            if where is gpu and id(each.trace) not in shown
        )
        traces += itertools.islice(ended, 0 if scene.mig_uuid else MOST_PROCESSES_IN_TIMELINE - len(holdings))

        clients = [*filter(None, [occurrence.client])]
        clients += [each for holding in holdings for each in self._registry.with_pid(holding.process.pid)]
        pools = itertools.chain(
            ((client, pool) for _, client, pool in self._ended_pools if client is occurrence.client),
            ((client, pool) for client in dict.fromkeys(clients) for pool in client.pools.values()),
        )
        here = (each for each in pools if each[1].report.gpu and self._is_at(occurrence, each[1].report.gpu))
        for client, pool in itertools.islice(here, MOST_POOLS_IN_TIMELINE):
            traces += self._of_pool(client, pool)
        return tuple(self.series(traces, occurrence.at, LOOKBACK_SECONDS + 1, now))

    def _is_at(self, occurrence: Occurrence, uuid: str | None) -> bool:
        if occurrence.gpu:
            return self._node.find_gpu(uuid) is occurrence.gpu
        return place(self._node, uuid)[1] == occurrence.uuid

    def series(self, traces: Iterable[Labelled], end: float, seconds: int, now: Now) -> Iterator[Series]:
        """Those with any point in the span before `end`, cut to the points that they have."""
        # Traces run on the monotonic clock, so a step of the wall clock moves all points together.
        to_unix = int(now.unix - now.monotonic)
        for label, trace in traces:
            first, points = trace.known_maxima(int(end) - seconds + 1, int(end))
            if points:
                yield replace(label, start=first + to_unix, bytes=points, simulated=self._simulated)

    def _of_pool(self, client: TrackedClient, pool: TrackedPool) -> tuple[Labelled, Labelled]:
        gpu, uuid = place(self._node, pool.report.gpu)
        label = Series(
            kind="pool_reserved",
            gpu=gpu,
            uuid=uuid,
            pid=client.pid,
            name=client.name,
            owner=client.owner,
            client_id=client.id,
            pool=pool.report.name,
            within=pool.report.within,
            bytes=[],
        )
        return Labelled(label, pool.reserved), Labelled(replace(label, kind="pool_used"), pool.used)


def _of_gpu(gpu: TrackedGpu) -> Labelled:
    return Labelled(Series(kind="gpu", gpu=gpu.index, uuid=gpu.uuid, name=gpu.name, bytes=[]), gpu.used)


def _of_holding(holding: TrackedHolding) -> Labelled:
    process, gpu = holding.process, holding.gpu
    label = Series(
        kind="process",
        gpu=gpu.index,
        uuid=gpu.uuid,
        pid=process.pid,
        name=process.name,
        owner=process.owner,
        bytes=[],
    )
    return Labelled(label, holding.memory)
