"""PyTorch's allocator: its figures, its snapshots and its recording. Nothing here starts CUDA."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpumemd.agent.explain import stacks
from gpumemd.explanation import LinesObstacle, SourceLine

_MOST_BLOCKS = 40_000  # A snapshot cannot be interrupted, and takes about 3 us for each.

Block = dict[str, Any]  # Or an event of the trace: both have `frames`.
TorchSnapshot = dict[str, Any]


class TorchAllocator:
    recordings = 0  # How many of ours share PyTorch's one recording.

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    @classmethod
    def started(cls) -> "TorchAllocator | None":
        torch = sys.modules.get("torch")
        # Before 2.1, a failed allocation is observed with the allocator's lock held.
        if torch and hasattr(torch, "cuda") and torch.cuda.is_initialized() and torch.__version__ >= "2.1":
            return cls(torch)
        return None

    @property
    def is_async(self) -> bool:
        return bool(self._torch.cuda.get_allocator_backend() != "native")

    def devices(self) -> list[int]:
        """Those that the job has used. Asking about the others creates no context."""
        count = self._torch.cuda.device_count() if self._torch.cuda.is_initialized() else 0
        return [device for device in range(count) if self.figure(device, "reserved_bytes", "peak")]

    def stats(self, device: int) -> dict[str, Any]:
        return dict(self._torch.cuda.memory_stats_as_nested_dict(device))

    def figure(self, device: int, name: str, which: str = "current") -> int:
        return int(self.stats(device)[name]["all"][which])

    def obstacle(self) -> LinesObstacle | None:
        """Why no snapshot may be taken now."""
        if self.is_async:
            return "async_allocator"
        # The job's own may have any length, and C++ frames, which take seconds to name.
        if not TorchAllocator.recordings and self._torch._C._cuda_isHistoryEnabled():
            return "own_recording"
        if sum(self.figure(device, "active") for device in self.devices()) > _MOST_BLOCKS:
            return "too_many_blocks"
        return None

    def snapshot(self) -> TorchSnapshot:
        return dict(self._torch.cuda.memory._snapshot())

    def segments(self) -> list[dict[str, Any]]:
        try:
            return list(self._torch.cuda.memory_snapshot(include_traces=False))
        except TypeError:  # Older releases always copy the trace too.
            return list(self._torch.cuda.memory_snapshot())

    def idle_in_graph_pools(self) -> Counter[int]:
        idle: Counter[int] = Counter()
        for segment in [] if self.obstacle() else self.segments():
            if any(segment["segment_pool_id"]):
                idle[segment["device"]] += segment["total_size"] - segment["allocated_size"]
        return idle

    def start_recording(self, events: int) -> None:
        """Python frames only, and only at allocations: a free then carries its allocation's frames."""
        self._torch.cuda.memory._record_memory_history("all", "alloc", "python", max_entries=events)

    def has_trace_longer_than(self, events: int) -> bool:
        """No, if there are too many blocks to look: a recording of ours must never stay on."""
        return not self.obstacle() and any(len(trace) > events for trace in self.snapshot()["device_traces"])

    def stop_recording(self) -> None:
        self._torch.cuda.memory._record_memory_history(None)


def live_blocks(segments: list[dict[str, Any]], device: int) -> Iterator[tuple[int, Block]]:
    """With their addresses."""
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"] if segment["device"] == device else ():
            if block["state"] != "inactive":
                yield address, block
            address += block["size"]


def line_of(block: Block) -> SourceLine | None:
    return stacks.users_line((f["filename"], f["line"], f["name"]) for f in block.get("frames", ()))
