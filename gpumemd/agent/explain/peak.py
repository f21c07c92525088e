"""Records PyTorch's allocations throughout, and tells what was live at the peak.

The trace is a ring, and copying it holds the job. So it is copied only when a new peak is about to drop out
of it or has stood for a while, and at the end.
"""

import pickle
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from gpumemd.agent.explain.pause import job_paused
from gpumemd.agent.explain.tally import by_line
from gpumemd.agent.explain.torch_allocator import Block, TorchAllocator, TorchSnapshot, line_of, live_blocks
from gpumemd.agent.isolation import new_lock
from gpumemd.explanation import MOST_LINES, JobInternals, LinesObstacle, LineUsage, PeakByLine

POLL_SECONDS = 0.05
EVENTS = 50_000
_STANDING_SECONDS = 3.0  # A job that is killed can tell only what was copied before.
_WORTH_A_COPY = 1.002  # A peak that only creeps up is not copied again for each few bytes.


@dataclass
class _DevicePeak:
    allocated: int = 0
    requested: int = 0
    events: int = 0  # At the last poll.
    rose_after: int | None = None  # The count of events before a peak that has not been copied yet.
    rose_at: float = 0.0
    lines: list[LineUsage] = field(default_factory=list)

    @property
    def is_due(self) -> bool:
        if self.rose_after is None:
            return False
        return (
            self.events - self.rose_after > EVENTS / 2 or time.monotonic() > self.rose_at + _STANDING_SECONDS
        )

    @property
    def explained(self) -> int:
        return sum(line.size_bytes for line in self.lines)


class PeakRecorder:
    """Make it as the job starts CUDA, call `poll` every `POLL_SECONDS`, and `finish` at the end."""

    def __init__(self, torch: Any, snapshot_path: str | None = None) -> None:
        self._allocator, self._path = TorchAllocator(torch), snapshot_path
        self._peaks: defaultdict[int, _DevicePeak] = defaultdict(_DevicePeak)
        self._lock = new_lock()
        self._saved_bytes = -1
        self.save_error: str | None = None
        self._obstacle: LinesObstacle | None = self._allocator.obstacle()
        if not self._obstacle:
            self._allocator.start_recording(EVENTS)
            TorchAllocator.recordings += 1

    def poll(self) -> bool:
        """Whether it has explained a new peak."""
        with self._lock:
            self._read_peaks()
            if is_due := any(peak.is_due for peak in self._peaks.values()):
                self._copy_trace()
            return is_due

    def finish(self) -> list[tuple[int, dict[str, Any]]]:
        """A `PeakByLine` for each device's ordinal, so far."""
        with self._lock:
            self._read_peaks()
            if any(peak.rose_after is not None for peak in self._peaks.values()):
                self._copy_trace()
            return [(device, asdict(self._summary(peak))) for device, peak in self._peaks.items()]

    def _read_peaks(self) -> None:
        for device in self._allocator.devices():
            stats, peak = self._allocator.stats(device), self._peaks[device]
            peak.allocated = max(peak.allocated, stats["allocated_bytes"]["all"]["peak"])
            requested = stats["requested_bytes"]["all"]["peak"]
            if requested > peak.requested and requested > peak.explained * _WORTH_A_COPY:
                peak.rose_after, peak.rose_at = peak.events, time.monotonic()
            peak.requested = max(peak.requested, requested)
            blocks, segments = stats["allocation"]["all"], stats["segment"]["all"]
            # A free is two events: asked for, and completed.
            peak.events = (
                blocks["allocated"] + 2 * blocks["freed"] + segments["allocated"] + segments["freed"]
            )

    def _copy_trace(self) -> None:
        for peak in self._peaks.values():
            peak.rose_after = None
        if obstacle := self._allocator.obstacle():
            self._obstacle = obstacle
            return
        with job_paused():
            snapshot = self._allocator.snapshot()
            for device, peak in self._peaks.items():
                lines = by_line((line_of(block), size) for block, size in live_at_peak(snapshot, device))
                if sum(line.size_bytes for line in lines) > peak.explained:
                    peak.lines = lines
            self._save(snapshot)
            del snapshot  # Before the collector is back, which would go through all of it.

    def _save(self, snapshot: TorchSnapshot) -> None:
        explained = sum(peak.explained for peak in self._peaks.values())
        if self._path and explained > self._saved_bytes:
            self._saved_bytes = explained
            try:
                with open(self._path, "wb") as file:
                    pickle.dump(snapshot, file)
            except OSError as error:
                self.save_error = f"cannot write the snapshot: {error.strerror}"

    def _summary(self, peak: _DevicePeak) -> PeakByLine:
        requested = max(peak.requested, peak.explained)
        total = max(peak.allocated, requested)
        rounding = total - requested if peak.lines else 0
        return PeakByLine(
            total,
            sum(line.size_bytes for line in peak.lines[MOST_LINES:]),
            rounding,
            total - rounding - peak.explained,
            self._obstacle,
            JobInternals(lines=tuple(peak.lines[:MOST_LINES])),
        )


def live_at_peak(snapshot: TorchSnapshot, device: int) -> list[tuple[Block, int]]:
    """Undoes the trace from the present back to its highest point. Gives the blocks and requested sizes."""
    live = {at: (block, block["requested_size"]) for at, block in live_blocks(snapshot["segments"], device)}
    events = [
        e for e in reversed(snapshot["device_traces"][device]) if e["action"] in ("alloc", "free_completed")
    ]
    level = highest = undo = 0
    for count, event in enumerate(events, 1):
        level += -event["size"] if event["action"] == "alloc" else event["size"]
        if level > highest:
            highest, undo = level, count
    for event in events[:undo]:
        if event["action"] == "alloc":
            live.pop(event["addr"], None)
        else:
            live[event["addr"]] = event, event["size"]
    return list(live.values())
