"""The last 15 minutes, read from the traces of what is live and of what has ended."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gpumemd.accounting.clients import TrackedClient, TrackedPool
from gpumemd.accounting.ledger import place
from gpumemd.accounting.node import Node
from gpumemd.accounting.series import HISTORY_SECONDS, Trace
from gpumemd.accounting.tracked import TrackedGpu, TrackedHolding
from gpumemd.model import Series

MOST_ENDED_SERIES = 1000


class Labelled(NamedTuple):
    """A trace, and a series without points that says what it is."""

    label: Series
    trace: Trace


class History:
    def __init__(self, simulated: bool) -> None:
        self._simulated = simulated
        # Apart, so that a client that keeps renaming its pools cannot push processes out.
        self._ended_holdings: deque[tuple[float, Labelled]] = deque(maxlen=MOST_ENDED_SERIES)
        self._ended_pools: deque[tuple[float, Labelled]] = deque(maxlen=MOST_ENDED_SERIES)

    def keep_holding(self, gpu: TrackedGpu, holding: TrackedHolding, when: float) -> None:
        self._ended_holdings.append((when, _of_holding(gpu, holding)))

    def keep_pool(self, node: Node, client: TrackedClient, pool: TrackedPool, when: float) -> None:
        self._ended_pools.extend((when, labelled) for labelled in _of_pool(node, client, pool))

    def expire(self, now: float) -> None:
        for ended in (self._ended_holdings, self._ended_pools):
            while ended and ended[0][0] < now - HISTORY_SECONDS:
                ended.popleft()

    def traces(self, node: Node, clients: Iterable[TrackedClient] | None) -> Iterator[Labelled]:
        """Without `clients`, there are no pools among them."""
        for gpu in node.gpus:
            yield Labelled(
                Series(kind="gpu", gpu=gpu.index, uuid=gpu.uuid, name=gpu.name, bytes=[]), gpu.used
            )
            yield from (_of_holding(gpu, holding) for holding in gpu.holdings.values())
        yield from (labelled for _, labelled in self._ended_holdings)
        if clients is None:
            return
        for client in clients:
            for pool in client.pools.values():
                yield from _of_pool(node, client, pool)
        yield from (labelled for _, labelled in self._ended_pools)

    def series(self, traces: Iterable[Labelled], end: float, seconds: int) -> Iterator[Series]:
        """Those with any point in the span before `end`, cut to the points that they have."""
        first = int(end) - seconds + 1
        # Traces run on the monotonic clock, so a step of the wall clock moves all points together.
        to_unix = int(time.time() - time.monotonic())
        for label, trace in traces:
            points = trace.maxima(first, int(end))
            while points and points[-1] is None:
                points.pop()
            if points:
                skip = next(i for i, point in enumerate(points) if point is not None)
                start = first + skip + to_unix
                yield replace(label, start=start, bytes=points[skip:], simulated=self._simulated)


def _of_holding(gpu: TrackedGpu, holding: TrackedHolding) -> Labelled:
    process = holding.process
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


def _of_pool(node: Node, client: TrackedClient, pool: TrackedPool) -> tuple[Labelled, Labelled]:
    gpu, uuid = place(node, pool.report.gpu)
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
