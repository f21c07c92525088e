"""Says why a job ran out of memory, as a pure function of the figures at that moment."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumemd.model import Cause, Holder
from gpumemd.sampling.readings import remainder
from gpumemd.units import MIB, format_bytes

_LEAST_GROWTH = 16 * MIB
_SHARE_OF_LARGEST_GROWTH = 0.25  # Less is a side show.
_LEAST_CACHED_SHARE = 0.02  # Every pool has some crumbs, which are no cause.


class Evidence(NamedTuple):
    victim: Holder
    neighbors: Sequence[Holder]
    requested: int | None
    used: int | None
    free: int | None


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
    return _of_the_request(evidence) or _of_growth(evidence) or _unexplained(evidence)


def _of_the_request(evidence: Evidence) -> Verdict | None:
    victim, _, requested, used, free = evidence
    if requested is None:
        return None
    if used is not None and free is not None and requested > used + free:
        return Verdict(
            "too_large", f"the request could never fit, as the GPU has {format_bytes(used + free)}"
        )

    live, reserved, limit = (
        victim.pool_used_bytes or 0,
        victim.pool_reserved_bytes or 0,
        victim.pool_limit_bytes,
    )
    cached = reserved - live
    gpu_had_room = free is not None and free >= requested
    # Cached memory counts against the limit too, unless the request could have been served from it.
    counted = reserved if gpu_had_room and cached < requested else live
    if limit is not None and counted + requested > limit:
        return Verdict(
            "own_limit", f"it hit its own limit of {format_bytes(limit)}, with {format_bytes(live)} live"
        )
    if cached >= requested > 0 and cached >= _LEAST_CACHED_SHARE * (used or reserved):
        room = f"{format_bytes(cached)} of its {format_bytes(reserved)} cached"
        return Verdict("fragmentation", f"its pool had room, with {room}, but was fragmented")
    if gpu_had_room:
        return Verdict("unknown", f"the cause is not known, as {format_bytes(free or 0)} were free")
    return None


def _of_growth(evidence: Evidence) -> Verdict | None:
    victim, neighbors, requested, used, free = evidence
    if victim.memory_bytes is None:  # Any of the others could be the job itself.
        return None
    usable = None if used is None or free is None else used + free
    would_fit_alone = usable is None or victim.memory_bytes + (requested or 0) <= usable
    shortfall = remainder(requested, free) or 0
    suspects = [victim]
    if would_fit_alone and sum(neighbor.growth_bytes or 0 for neighbor in neighbors) >= shortfall:
        suspects += neighbors

    largest = max(suspect.growth_bytes or 0 for suspect in suspects)
    least = max(_LEAST_GROWTH, _SHARE_OF_LARGEST_GROWTH * largest)
    growers = [suspect for suspect in suspects if (suspect.growth_bytes or 0) >= least]
    left = "" if free is None else f", which left {format_bytes(free)} free"
    if not growers:
        if would_fit_alone:
            return None
        held = f"the {format_bytes(victim.memory_bytes)} that it held"
        return Verdict(
            "too_large", f"the request could never fit beside {held}, on a GPU of {format_bytes(usable or 0)}"
        )

    # Of those that grew much, the last one took the room that had been left.
    culprit = min(growers, key=lambda each: (each.grew_seconds_ago or 0, -(each.growth_bytes or 0)))
    size, growth = culprit.memory_bytes or 0, culprit.growth_bytes or 0
    start = "nothing" if growth == size else format_bytes(size - growth)
    grew = f"grew from {start} to {format_bytes(size)} in the minute before{left}"
    if culprit is victim:
        return Verdict("own_growth", f"the job itself {grew}")
    return Verdict("neighbor", f"a neighbour, {who(culprit)}, {grew}", culprit.pid)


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
