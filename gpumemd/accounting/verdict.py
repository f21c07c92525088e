"""Says why a job ran out of memory, as a pure function of the figures at that moment."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumemd.model import Cause, Holder
from gpumemd.sampling.readings import remainder, total
from gpumemd.units import MIB, format_bytes

_LEAST_GROWTH = 16 * MIB
_TELLING_SHARE = 0.25  # A size that is less than this share of another is a side show beside it.
_SHARE_OF_POOL_CACHED = 0.05  # Every pool has some crumbs, which are no cause.
_SHARE_OF_GPU_CACHED = 0.02


class Evidence(NamedTuple):
    victim: Holder
    neighbors: Sequence[Holder]
    requested: int | None
    used: int | None
    free: int | None

    @property
    def usable(self) -> int | None:
        return total([self.used, self.free])

    @property
    def cached(self) -> int:
        return remainder(self.victim.pool_reserved_bytes, self.victim.pool_used_bytes) or 0

    @property
    def gpu_had_room(self) -> bool:
        return remainder(self.free, self.requested) is not None

    @property
    def would_fit_alone(self) -> bool:
        return self.usable is None or (self.victim.memory_bytes or 0) + (self.requested or 0) <= self.usable

    @property
    def neighbors_growth(self) -> int:
        return sum(neighbor.growth_bytes or 0 for neighbor in self.neighbors)


class Verdict(NamedTuple):
    cause: Cause
    reason: str
    culprit_pid: int | None = None


def who(holder: Holder) -> str:
    if holder.pid is None:
        return holder.name or "a process that the daemon cannot see"
    return f"{holder.name or 'process'} (PID {holder.pid}, {holder.owner})"


def judge(evidence: Evidence) -> Verdict:
    """The first explanation that fits. `reason` completes a sentence that says what happened."""
    for explain in (_too_large, _own_limit, _fragmentation, _had_room, _growth, _filled_it_alone):
        if verdict := explain(evidence):
            return verdict
    return _unexplained(evidence)


def _too_large(evidence: Evidence) -> Verdict | None:
    if evidence.usable is None or (evidence.requested or 0) <= evidence.usable:
        return None
    return Verdict(
        "too_large", f"the request could never fit, as the GPU has {format_bytes(evidence.usable)}"
    )


def _own_limit(evidence: Evidence) -> Verdict | None:
    victim, requested = evidence.victim, evidence.requested
    if requested is None or victim.pool_limit_bytes is None:
        return None
    live = victim.pool_used_bytes or 0
    # Cached memory counts against the limit too, unless the request could have been served from it.
    counted = live + evidence.cached if evidence.gpu_had_room and evidence.cached < requested else live
    if counted + requested <= victim.pool_limit_bytes:
        return None
    limit = format_bytes(victim.pool_limit_bytes)
    return Verdict("own_limit", f"it hit its own limit of {limit}, with {format_bytes(live)} live")


def _fragmentation(evidence: Evidence) -> Verdict | None:
    cached, reserved = evidence.cached, evidence.victim.pool_reserved_bytes or 0
    least = max(
        _SHARE_OF_POOL_CACHED * reserved,
        0 if evidence.gpu_had_room else _SHARE_OF_GPU_CACHED * (evidence.used or 0),
        0 if evidence.gpu_had_room else _TELLING_SHARE * evidence.neighbors_growth,
    )
    if not evidence.requested or cached < max(evidence.requested, least):
        return None
    room = f"{format_bytes(cached)} of its {format_bytes(reserved)} cached"
    return Verdict("fragmentation", f"its pool had room, with {room}, but was fragmented")


def _had_room(evidence: Evidence) -> Verdict | None:
    if not evidence.gpu_had_room:
        return None
    return Verdict("unknown", f"the cause is not known, as {format_bytes(evidence.free or 0)} were free")


def _growth(evidence: Evidence) -> Verdict | None:
    victim, neighbors, requested, _, free = evidence
    if victim.memory_bytes is None:  # Any of the others could be the job itself.
        return None
    suspects = [victim]
    if evidence.would_fit_alone and evidence.neighbors_growth >= (remainder(requested, free) or 0):
        suspects += neighbors
    largest = max(suspect.growth_bytes or 0 for suspect in suspects)
    least = max(_LEAST_GROWTH, _TELLING_SHARE * largest)
    growers = [suspect for suspect in suspects if (suspect.growth_bytes or 0) >= least]
    if not growers:
        return None

    # Of those that grew much, the last one took the room that had been left.
    culprit = min(growers, key=lambda each: (each.grew_seconds_ago or 0, -(each.growth_bytes or 0)))
    size, growth = culprit.memory_bytes or 0, culprit.growth_bytes or 0
    start = "nothing" if growth == size else format_bytes(size - growth)
    grew = f"grew from {start} to {format_bytes(size)} in the minute before"
    left = "" if free is None else f", which left {format_bytes(free)} free"
    if culprit is not victim:
        return Verdict("neighbor", f"a neighbour, {who(culprit)}, {grew}{left}", culprit.pid)
    biggest = max([victim, *neighbors], key=lambda each: each.memory_bytes or 0)
    if biggest is not victim:
        left += f" beside the {format_bytes(biggest.memory_bytes or 0)} of {who(biggest)}"
    return Verdict("own_growth", f"the job itself {grew}{left}")


def _filled_it_alone(evidence: Evidence) -> Verdict | None:
    if evidence.would_fit_alone:
        return None
    held = evidence.victim.memory_bytes or 0
    sizes = f"{format_bytes(held)} of the GPU's {format_bytes(evidence.usable or 0)}"
    if (evidence.requested or 0) < _TELLING_SHARE * held:
        return Verdict("own_growth", f"the job itself had grown, over more than a minute, to {sizes}")
    return Verdict("too_large", f"the request could never fit, as it already held {sizes}")


def _unexplained(evidence: Evidence) -> Verdict:
    if evidence.victim.memory_bytes is None or evidence.free is None:
        return Verdict(
            "unknown", "the cause is not known, as the daemon has no figures for it from the driver"
        )
    others = sum(neighbor.memory_bytes or 0 for neighbor in evidence.neighbors)
    return Verdict(
        "unknown",
        f"the cause is not known, as nothing grew much in the minute before: it held "
        f"{format_bytes(evidence.victim.memory_bytes)}, others held {format_bytes(others)} and "
        f"{format_bytes(evidence.free)} were free",
    )
