"""Says why a job ran out of memory: by who held the memory at that moment, and then by who had moved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpumemd.accounting.growth import Trend
from gpumemd.model import Cause, Holder
from gpumemd.sampling.readings import remainder
from gpumemd.units import GIB, MIB, format_bytes, format_duration

# Shares of the GPU.
_UNUSABLE_REST = 0.02  # The driver refuses requests a little before the last byte is gone.
_FULL_FOR_ANY_REQUEST = 0.1
_SMALL = 0.1  # A holder with less is not worth blaming.
_NO_REAL_LIMIT = 0.98

_CRUMBS_OF_POOL = 0.04  # Every pool has this much in pieces that nothing fits into.
_CRUMBS_BYTES = 64 * MIB
_TELLING_SHARE = 0.25  # A size that is less than this share of another matters little beside it.
_WELL_SAMPLED_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The GPU, or MIG instance, at the moment of a failure. `siblings` are the rest of the victim's job."""

    victim: Holder
    siblings: Sequence[Holder] = ()
    neighbors: Sequence[Holder] = ()
    requested: int | None
    usable: int | None
    free: int | None
    graph_bytes: int = 0
    trend: Trend | None = None
    framework: str | None = None
    allocator: str | None = None
    outside_pool: bool = False
    has_known_mistake: bool = False  # By its explanation, such as a list that keeps every output.

    @property
    def live(self) -> int:
        return self.victim.pool_used_bytes or 0

    @property
    def cached(self) -> int:
        return remainder(self.victim.pool_reserved_bytes, self.victim.pool_used_bytes) or 0

    @property
    def outside_pools(self) -> int:
        return remainder(self.victim.memory_bytes, self.victim.pool_reserved_bytes) or 0

    @property
    def job_bytes(self) -> int:
        return _held_by([self.victim, *self.siblings])

    @property
    def neighbors_bytes(self) -> int:
        return _held_by(self.neighbors)

    @property
    def shortfall(self) -> int:
        return remainder(self.requested, self.free) or 0

    @property
    def room_for_pool(self) -> int | None:
        """The most that the victim's pool could have held: its limit, or what all else left it."""
        left = None if self.free is None else self.live + self.cached + self.free
        return min(filter(None, (self.victim.pool_limit_bytes, left)), default=None)

    @property
    def gpu_had_room(self) -> bool:
        if self.free is None:
            return False
        if self.requested is None:
            return self.free > max(_FULL_FOR_ANY_REQUEST * (self.usable or 0), GIB)
        return self.free - self.requested >= _UNUSABLE_REST * (self.usable or 0)

    def is_small(self, size: int) -> bool:
        return size < _SMALL * (self.usable or 0)


class Verdict(NamedTuple):
    """`reason` completes a sentence that says what happened."""

    cause: Cause
    reason: str
    culprit: Holder | None = None


def who(holder: Holder) -> str:
    name = f"{holder.name or 'process'}{'' if holder.rank is None else f' rank {holder.rank}'}"
    if holder.pid is None:
        return holder.name or "a process that gpumemd cannot see"
    return f"{name} (PID {holder.pid}, {holder.owner})"


def judge(evidence: Evidence) -> Verdict:
    """The first explanation that fits."""
    rules = (_too_large, _leak, _own_limit, _outside_pools, _fragmentation, _unknown, _neighbor)
    return next(filter(None, (rule(evidence) for rule in rules)), None) or _own_memory(evidence)


def _held_by(holders: Sequence[Holder]) -> int:
    return sum(holder.memory_bytes or 0 for holder in holders)


def _too_large(evidence: Evidence) -> Verdict | None:
    if evidence.usable is None or (evidence.requested or 0) <= evidence.usable:
        return None
    return Verdict(
        "too_large", f"the request could never fit into all of its {format_bytes(evidence.usable)}"
    )


def _leak(evidence: Evidence) -> Verdict | None:
    trend, held = evidence.trend, evidence.live or evidence.victim.memory_bytes or 0
    if not trend or trend.rise < max(evidence.shortfall, evidence.cached, _SMALL * held):
        return None
    # With few readings the floor can be a step's own memory, as when the sequences get longer.
    if trend.seconds < _WELL_SAMPLED_SECONDS and trend.rise < held - trend.floor_bytes + (
        evidence.requested or 0
    ):
        return None
    if not _own_limit(evidence) and (
        evidence.gpu_had_room or _neighbor(evidence) or _outside_pools(evidence)
    ):
        return None
    what = "live memory" if evidence.victim.pool_used_bytes is not None else "memory"
    rise = f"from {format_bytes(trend.start_bytes)} to {format_bytes(min(trend.floor_bytes, held))}"
    return Verdict(
        "leak", f"the floor of its {what} rose steadily {rise} in {format_duration(trend.seconds)}"
    )


def _own_limit(evidence: Evidence) -> Verdict | None:
    limit, requested, live = evidence.victim.pool_limit_bytes, evidence.requested, evidence.live
    if limit is None or evidence.outside_pool or limit >= _NO_REAL_LIMIT * (evidence.usable or 2 * limit):
        return None
    under_limit = limit - live - evidence.cached
    is_tighter_than_gpu = evidence.free is None or under_limit <= evidence.free
    if requested is None:
        is_hit = is_tighter_than_gpu and under_limit < _SMALL * limit
    else:
        # The cache counts against the limit too, unless the request could have been served from it. JAX has
        # already let go of a failed computation's other buffers, so its cache then shows nothing. And
        # cudaMallocAsync has no pieces.
        cache_was_no_help = (
            evidence.cached < requested
            or not _is_more_than_crumbs(evidence)
            or evidence.framework == "jax"
            or evidence.allocator == "cudaMallocAsync"
        )
        is_hit = live + requested > limit or (
            is_tighter_than_gpu and requested > under_limit and cache_was_no_help
        )
    if not is_hit:
        return None
    left = "" if evidence.free is None else f" and {format_bytes(evidence.free)} free on the GPU"
    return Verdict(
        "own_limit", f"it hit its own limit of {format_bytes(limit)}, with {format_bytes(live)} live{left}"
    )


def _is_more_than_crumbs(evidence: Evidence) -> bool:
    pools = evidence.cached + evidence.live + _held_by(evidence.siblings)
    share = _SMALL if evidence.has_known_mistake else _CRUMBS_OF_POOL
    return evidence.cached >= max(share * pools, _CRUMBS_BYTES)


def _outside_pools(evidence: Evidence) -> Verdict | None:
    outside, reserved = evidence.outside_pools, evidence.victim.pool_reserved_bytes or 0
    others = evidence.job_bytes - (evidence.victim.memory_bytes or 0)
    if outside <= reserved + others or outside < evidence.shortfall or evidence.is_small(outside):
        return None
    if evidence.gpu_had_room or _neighbor(evidence):
        return None
    held, live = format_bytes(outside + reserved), format_bytes(evidence.live)
    return Verdict(
        "outside_pools",
        f"{format_bytes(outside)} of its {held} were in no pool, and {live} live in its pools",
    )


def _fragmentation(evidence: Evidence) -> Verdict | None:
    cached, requested = evidence.cached, evidence.requested
    if not _is_more_than_crumbs(evidence):
        return None
    room = f"{format_bytes(cached)} of its {format_bytes(cached + evidence.live)} cached"
    if evidence.gpu_had_room:
        is_cause = requested is not None and cached >= requested
    elif requested is None:
        is_cause = evidence.outside_pool and not evidence.is_small(cached)
    else:
        is_cause = cached + (evidence.free or 0) >= requested
    if not is_cause or (_neighbor(evidence) and 2 * cached < evidence.neighbors_bytes):
        return None
    if evidence.outside_pool:
        return Verdict("fragmentation", f"its pool kept {room}, which a request outside the pool cannot use")
    if evidence.gpu_had_room and (limit := evidence.victim.pool_limit_bytes):
        room += f" under its limit of {format_bytes(limit)}"
    elif evidence.free is not None:
        room += f" and {format_bytes(evidence.free)} free"
    return Verdict("fragmentation", f"there was room, with {room}, but its pool was fragmented")


def _unknown(evidence: Evidence) -> Verdict | None:
    if evidence.gpu_had_room:
        return Verdict("unknown", f"the cause is not known, as {format_bytes(evidence.free or 0)} were free")
    if evidence.victim.memory_bytes is None or evidence.free is None or evidence.usable is None:
        return Verdict("unknown", "the cause is not known, as the driver has no figures for it")
    seen = evidence.job_bytes + evidence.neighbors_bytes
    if (unseen := evidence.usable - evidence.free - seen) > seen:
        return Verdict(
            "unknown",
            f"the cause is not known, as {format_bytes(unseen)} were held too briefly to see by whom",
        )
    return None


def _neighbor(evidence: Evidence) -> Verdict | None:
    theirs, ours = evidence.neighbors_bytes, evidence.job_bytes
    if evidence.victim.memory_bytes is None or evidence.gpu_had_room or not theirs:
        return None
    is_most_of_gpu = 2 * theirs > (evidence.usable or 0)
    would_fit_alone = theirs + evidence.cached >= evidence.shortfall
    if evidence.is_small(theirs) or not would_fit_alone:
        return None
    culprit = max(evidence.neighbors, key=lambda each: each.memory_bytes or 0)
    mover = _last_to_move(evidence)
    if not (is_most_of_gpu or mover or theirs >= ours + _TELLING_SHARE * (evidence.requested or 0)):
        return None
    if mover and (theirs < ours or (mover.memory_bytes or 0) * 2 >= (culprit.memory_bytes or 0)):
        culprit = mover
    size = culprit.memory_bytes or 0
    did = _grew(culprit) if culprit is mover else f"held {format_bytes(size)}"
    rest = (
        [] if evidence.is_small(theirs - size) else [f"other neighbours held {format_bytes(theirs - size)}"]
    )
    rest += [f"the job held {format_bytes(ours)}"] if ours else []
    beside = f", while {' and '.join(rest)}" if rest else ""
    return Verdict("neighbor", f"a neighbour, {who(culprit)}, {did}{beside}{_left(evidence)}", culprit)


def _last_to_move(evidence: Evidence) -> Holder | None:
    """The neighbour that took the room which had been left, if one did so after the job last grew much."""
    movers = [each for each in evidence.neighbors if each.growth_bytes]
    growth = sum(each.growth_bytes or 0 for each in movers)
    if not movers or growth < evidence.shortfall or evidence.is_small(growth):
        return None
    mover = max(movers, key=lambda each: each.growth_bytes or 0)
    for own in (evidence.victim, *evidence.siblings):
        grew_much = (own.growth_bytes or 0) >= _TELLING_SHARE * growth
        if grew_much and (own.grew_seconds_ago or 0) <= (mover.grew_seconds_ago or 0):
            return None
    return mover


def _grew(holder: Holder) -> str:
    size, growth = holder.memory_bytes or 0, holder.growth_bytes or 0
    start = "nothing" if growth == size else format_bytes(size - growth)
    return f"grew from {start} to {format_bytes(size)} in the minute before"


def _left(evidence: Evidence) -> str:
    return "" if evidence.free is None else f", which left {format_bytes(evidence.free)} free"


def _own_memory(evidence: Evidence) -> Verdict:
    victim, ours, requested = evidence.victim, evidence.job_bytes, evidence.requested or 0
    held = f"{format_bytes(ours)} of the {format_bytes(evidence.usable or 0)}"
    parts = {
        "live": evidence.live - evidence.graph_bytes,
        "in CUDA graphs": evidence.graph_bytes,
        "cached": evidence.cached,
        "outside its pools": evidence.outside_pools,
        "in its other processes": ours - (victim.memory_bytes or 0),
    }
    told = [
        f"{format_bytes(size)} {name}" for name, size in parts.items() if size and size >= _SMALL / 2 * ours
    ]
    held += f" ({', '.join(told)})" if told else ""
    if ours + requested > (evidence.usable or 0) and requested >= _TELLING_SHARE * ours:
        return Verdict("too_large", f"the request could never fit, as the job already held {held}")
    theirs = evidence.neighbors_bytes
    beside = "" if evidence.is_small(theirs) else f" and its neighbours {format_bytes(theirs)}"
    return Verdict("own_growth", f"the job itself held {held}{beside}{_left(evidence)}")
