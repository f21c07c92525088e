"""The idle memory in CUDA graphs' private pools. PyTorch counts it as cache, yet nothing else can use it.

Only a snapshot tells, and that holds the allocator's lock and the GIL for about 3 µs a block.
"""

import sys
import time
from typing import Any, NamedTuple

# The share of the job's time that snapshots may take, by what has happened since the last one.
_SHARE_AFTER_FAILURE, _SHARE_AFTER_NEW_SEGMENTS, _SHARE_OTHERWISE = 0.1, 0.005, 0.0005


class _GraphCount(NamedTuple):
    idle_bytes: int
    segments: object
    allocated_bytes: int
    at: float
    seconds: float


class GraphPools:
    def __init__(self) -> None:
        self._counts: dict[int, _GraphCount] = {}
        self._class_references: int | None = None
        self._has_graphs = False

    def has_graphs(self, torch: Any) -> bool:
        """Whether the job has made a graph since this was first asked."""
        if not self._has_graphs and hasattr(torch.cuda, "CUDAGraph"):
            # `torch.cuda.graph` keeps its stream. A capture without it shows only in that each graph
            # holds a reference to its class.
            references = sys.getrefcount(torch.cuda.CUDAGraph)
            self._class_references = min(references, self._class_references or references)
            stream = getattr(torch.cuda.graph, "default_capture_stream", None)
            self._has_graphs = stream is not None or references > self._class_references
        return self._has_graphs

    def idle_bytes(self, torch: Any, device: int, stats: dict[str, Any], has_failed: bool) -> int:
        if not self.has_graphs(torch):
            return 0
        segments, allocated = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]["current"]
        started = time.monotonic()
        if last := self._counts.get(device):
            share = _SHARE_OTHERWISE if segments == last.segments else _SHARE_AFTER_NEW_SEGMENTS
            is_due = (started - last.at) * (_SHARE_AFTER_FAILURE if has_failed else share) > last.seconds
            if not is_due or (segments, allocated) == (last.segments, last.allocated_bytes):
                return last.idle_bytes
        idle: int = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == device and any(segment.get("segment_pool_id", ()))
        )
        self._counts[device] = _GraphCount(idle, segments, allocated, started, time.monotonic() - started)
        return idle


graph_pools = GraphPools()
