"""Watches a job for a while, and tells what grew.

Memory rises and falls within each step. So the start, the middle and the end each get a few readings, and
only what rose in their lowest ones, and was still rising in the second half, has grown.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpumemd.agent.explain import jax, moments
from gpumemd.agent.explain.pause import LOOK_SECONDS, job_paused
from gpumemd.agent.explain.tally import by_line
from gpumemd.agent.explain.torch_allocator import TorchAllocator, line_of, live_blocks
from gpumemd.agent.isolation import Wait, new_lock
from gpumemd.explanation import (
    MOST_LINES,
    Framework,
    JobInternals,
    LinesObstacle,
    LineUsage,
    RecordedGrowth,
    SourceLine,
    TensorHolder,
)
from gpumemd.protocol import LONGEST_RECORDING_SECONDS

_READINGS = 6
_SHARE_OF_READINGS = 0.1  # Of the whole time, for each of the three rounds.
_EVENTS = 1  # Live blocks keep their frames without a trace. A longer one shows that the job took over.

_one_at_a_time = new_lock()
FrameworkOnGpu = tuple[Framework, int]


@dataclass
class _Round:
    """One pool's readings at the start, the middle or the end."""

    live: list[int] = field(default_factory=list)
    lines: list[dict[SourceLine | None, LineUsage]] = field(default_factory=list)
    holders: dict[tuple[str, str | None], TensorHolder] = field(default_factory=dict)

    def add(self, live: int, lines: list[LineUsage]) -> None:
        self.live.append(live)
        self.lines.append({line.where: line for line in lines})

    def lowest(self, where: SourceLine | None) -> LineUsage:
        nothing = LineUsage(0, 0, where)
        readings = (lines.get(where, nothing) for lines in self.lines)
        return min(readings, key=lambda line: line.size_bytes, default=nothing)


def watch(seconds: float, wait: Wait) -> list[tuple[int, RecordedGrowth]]:
    if not 0 < seconds <= LONGEST_RECORDING_SECONDS:
        raise ValueError(f"a recording lasts up to {LONGEST_RECORDING_SECONDS} seconds")
    if not _one_at_a_time.acquire(blocking=False):
        raise RuntimeError("the job is being recorded already")
    try:
        return _watch(TorchAllocator.started(), seconds, wait)
    finally:
        _one_at_a_time.release()


def _watch(allocator: TorchAllocator | None, seconds: float, wait: Wait) -> list[tuple[int, RecordedGrowth]]:
    began, rounds = time.monotonic(), []
    with _recording(allocator):
        for share in (0, (1 - _SHARE_OF_READINGS) / 2, 1 - _SHARE_OF_READINGS):
            wait(max(0, began + share * seconds - time.monotonic()))
            rounds.append(_read_round(allocator, seconds * _SHARE_OF_READINGS, wait))
        obstacle = allocator.obstacle() if allocator else None
    return [
        (pool[1], _compare(pool[0], seconds, obstacle, *(each[pool] for each in rounds)))
        for pool in list(rounds[-1])
    ]


@contextlib.contextmanager
def _recording(allocator: TorchAllocator | None) -> Iterator[None]:
    if not allocator or allocator.obstacle() or TorchAllocator.recordings:
        yield
        return
    allocator.start_recording(_EVENTS)
    TorchAllocator.recordings += 1
    try:
        yield
    finally:
        try:
            with job_paused():
                if not allocator.has_trace_longer_than(_EVENTS):
                    allocator.stop_recording()
        finally:
            TorchAllocator.recordings -= 1


def _read_round(
    allocator: TorchAllocator | None, seconds: float, wait: Wait
) -> defaultdict[FrameworkOnGpu, _Round]:
    pools: defaultdict[FrameworkOnGpu, _Round] = defaultdict(_Round)
    end = time.monotonic() + seconds
    for _ in range(_READINGS):
        before = time.monotonic()
        with job_paused():
            _read_lines(allocator, pools)
        wait(max(seconds / _READINGS, time.monotonic() - before))
        if time.monotonic() > end:
            break
    with job_paused():
        explanations = moments.at_present(for_growth=True)
    for device, found in explanations:
        if found.framework and found.private:
            holders = {(h.name, h.where.function if h.where else None): h for h in found.private.holders}
            pools[found.framework, device].holders = holders
    return pools


def _read_lines(allocator: TorchAllocator | None, pools: defaultdict[FrameworkOnGpu, _Round]) -> None:
    if allocator:
        segments = [] if allocator.obstacle() else allocator.segments()
        for device in allocator.devices():
            blocks = ((line_of(block), block["size"]) for _, block in live_blocks(segments, device))
            pools["pytorch", device].add(allocator.figure(device, "allocated_bytes"), by_line(blocks))
    if backend := jax.started_backend():
        arrays = jax.JaxArrays(backend, time.monotonic() + LOOK_SECONDS)
        for device, live in arrays.live_bytes().items():
            pools["jax", device].add(live, arrays.lines(device))


def _compare(
    framework: Framework,
    seconds: float,
    obstacle: LinesObstacle | None,
    start: _Round,
    middle: _Round,
    end: _Round,
) -> RecordedGrowth:
    grown = max(0, min(end.live, default=0) - min(start.live, default=0))
    lines, holders = [], []
    for where in end.lines[-1] if end.lines and grown > 0 else ():
        first, half, last = (each.lowest(where) for each in (start, middle, end))
        if first.size_bytes <= half.size_bytes < last.size_bytes:
            lines.append(
                LineUsage(last.size_bytes - first.size_bytes, max(0, last.blocks - first.blocks), where)
            )
    for key, holder in end.holders.items():
        before, halfway = (each.holders.get(key) for each in (start, middle))
        size, graphs = (before.size_bytes, before.graphs) if before else (0, 0)
        if not halfway or holder.in_pass:
            continue
        if size <= halfway.size_bytes < holder.size_bytes or graphs < halfway.graphs < holder.graphs:
            holders.append(replace(holder, size_bytes=max(0, holder.size_bytes - size)))
    lines.sort(key=lambda line: -line.size_bytes)
    private = JobInternals(None, tuple(holders), tuple(lines[:MOST_LINES]))
    return RecordedGrowth(framework, seconds, grown, obstacle if framework == "pytorch" else None, private)
