"""Who held what on a GPU or MIG instance at the moment of an occurrence."""

from dataclasses import replace
from typing import NamedTuple

from gpumemd.accounting.node import RECENT_SECONDS, Node
from gpumemd.accounting.occurrence import Occurrence
from gpumemd.accounting.series import Trace
from gpumemd.accounting.tracked import Moment, PoolSum, TrackedGpu, TrackedHolding
from gpumemd.accounting.verdict import Evidence
from gpumemd.model import Holder
from gpumemd.sampling.host.records import NOBODY
from gpumemd.sampling.readings import remainder, total

LOOKBACK_SECONDS = 60
SETTLE_SECONDS = 0.05  # What filled the GPU just before a failure is seen at the watcher's next tick.


class Fill(NamedTuple):
    """`unseen` is held by no listed process. A sidecar's neighbours are all in there."""

    usable: int | None
    used: int | None
    unseen: int | None


class Scene(NamedTuple):
    mig_uuid: str | None
    usable: int | None
    free: int | None
    used: int | None
    holders: dict[TrackedHolding | None, Holder]  # None is for the memory of no listed process.
    victim: TrackedHolding | None


def fill_of(gpu: TrackedGpu, mig_uuid: str | None, moment: Moment) -> Fill:
    level, sizes = moment.level, moment.level.processes or {}
    if mig_uuid:
        listed = total(sizes.get(pid) for pid, each in moment.holdings.items() if each.mig_uuid == mig_uuid)
        unseen = _unseen_in_instance(gpu, mig_uuid)
        return Fill(gpu.usable_in(mig_uuid), total([listed, unseen]), unseen)
    listed = None if level.processes is None else total(sizes.values())
    if gpu.reading and gpu.reading.is_numa_node:  # The rest is mostly page cache, which gives way.
        return Fill(gpu.usable_bytes, listed, None)
    # While memory moves, the level has no rest of its own, and the last one that it had is the best guess.
    unseen = gpu.unattributed.value if level.unattributed is None else level.unattributed
    return Fill(gpu.usable_bytes, level.used, unseen if listed is not None else None)


def _unseen_in_instance(gpu: TrackedGpu, mig_uuid: str) -> int | None:
    """Instances are read at full samples only."""
    instance = gpu.instance(mig_uuid)
    if not (gpu.reading and instance and instance.memory):
        return None
    sizes = gpu.reading.level.processes or {}
    pids = {pid for each in gpu.reading.mig if gpu.instance(each.uuid) is instance for pid in each.pids}
    return remainder(instance.memory.used, total(map(sizes.get, pids))) or 0


def choose_moment(node: Node, occurrence: Occurrence) -> Moment | None:
    gpu, at, report = occurrence.gpu, occurrence.at, occurrence.report
    if not (gpu and gpu.level):
        return None
    around = list(gpu.moments_between(at - SETTLE_SECONDS, at + max(SETTLE_SECONDS, gpu.longest_gap)))
    candidates = [moment for moment in around if occurrence.victim_in(node, moment)]
    if not candidates and report:  # The report may have been read after its process had gone.
        earlier = gpu.moments_between(at - RECENT_SECONDS, at)
        last = next((moment for moment in earlier if occurrence.victim_in(node, moment)), None)
        candidates = [last] if last and report.at is None else []

    def misfit(moment: Moment) -> int:
        """A framework empties its cache before it fails, so what it saw free tells the moment best."""
        usable, used, _ = fill_of(gpu, occurrence.mig_uuid, moment)
        seen_free = report.free_bytes if report else None
        return abs((usable or 0) - (used or 0) - seen_free) if seen_free is not None else -(used or 0)

    return min(candidates or around, key=misfit, default=None)


def scene_of(node: Node, occurrence: Occurrence) -> Scene:
    gpu, moment, report = occurrence.gpu, occurrence.moment, occurrence.report
    seen_free = report.free_bytes if report else None
    if not (gpu and moment):
        return Scene(
            occurrence.mig_uuid,
            gpu.usable_in(occurrence.mig_uuid) if gpu else None,
            seen_free,
            None,
            {},
            None,
        )
    victim = occurrence.victim_in(node, moment)
    mig_uuid = occurrence.mig_uuid or (victim.mig_uuid if victim else None)
    if occurrence.victim and not mig_uuid and gpu.reading and gpu.reading.mig:  # Any instance could be its.
        return Scene(None, None, seen_free, None, {}, None)
    usable, used, unseen = fill_of(gpu, mig_uuid, moment)
    holders: dict[TrackedHolding | None, Holder] = {
        holding: _holder(occurrence, holding, moment.size_of(holding))
        for holding in moment.holdings.values()
        if not mig_uuid or holding.mig_uuid == mig_uuid or holding is victim
    }
    if unseen:
        growth, ago = (None, None) if mig_uuid else _growth(gpu.unattributed, unseen, occurrence.at, None)
        holders[None] = Holder(owner=NOBODY, memory_bytes=unseen, growth_bytes=growth, grew_seconds_ago=ago)
    free = None if usable is None or used is None else max(usable - used, 0)
    if seen_free is not None and usable is not None and seen_free <= usable:
        if victim and free is not None:
            holders[victim] = _corrected(holders[victim], victim, occurrence.own_pools, seen_free - free)
        free, used = seen_free, usable - seen_free
    return Scene(mig_uuid, usable, seen_free if free is None else free, used, holders, victim)


def _corrected(listed: Holder, holding: TrackedHolding, pools: PoolSum | None, freed: int) -> Holder:
    """The watcher can miss a victim's last moves. Its own pools say how much of the difference is its."""
    if listed.memory_bytes is None or pools is None:
        return listed
    size = listed.memory_bytes - freed
    if freed > 0:
        return replace(listed, memory_bytes=min(max(size, pools.reserved), listed.memory_bytes))
    explained = pools.reserved + (holding.tally.overhead_bytes or 0)
    return replace(listed, memory_bytes=max(min(size, explained), listed.memory_bytes))


def _holder(occurrence: Occurrence, holding: TrackedHolding, size: int | None) -> Holder:
    process, pools = holding.process, _pools_at_size(occurrence, holding, size)
    is_recent = holding.since > occurrence.at - LOOKBACK_SECONDS
    growth, ago = _growth(holding.memory, size, occurrence.at, holding.baseline if is_recent else None)
    own_job = occurrence.host.job if occurrence.host else None
    is_sibling = own_job and process.job and own_job.key == process.job.key
    return Holder(
        pid=process.pid,
        name=process.name,
        rank=process.host.rank if process.host else None,
        owner=process.owner,
        role="same_job" if is_sibling else None,
        memory_bytes=size,
        growth_bytes=growth,
        grew_seconds_ago=ago,
        pool_reserved_bytes=pools.reserved if pools else None,
        pool_used_bytes=pools.used if pools else None,
        pool_limit_bytes=pools.limit if pools else None,
    )


def _pools_at_size(occurrence: Occurrence, holding: TrackedHolding, size: int | None) -> PoolSum | None:
    """Its pools from before or after the occurrence, whichever were read while it had this size."""
    size_before, before = occurrence.pools.get(holding, (None, None))
    if size_before == size:
        return before
    return holding.pools if holding.pools and holding.matched == (size, holding.pools.reserved) else None


def _growth(trace: Trace, size: int | None, at: float, baseline: int | None) -> tuple[int | None, int | None]:
    """How far `size` is above the minute's low, and how many seconds ago it passed half of that."""
    if size is None:
        return None, None
    points = trace.maxima(int(at) - LOOKBACK_SECONDS, int(at) - 1)
    low = min(point for point in (*points, baseline, size) if point is not None)
    if low == size:
        return 0, None
    below_half = (ago for ago, point in enumerate(reversed(points)) if (point or 0) <= (low + size) / 2)
    return size - low, next(below_half, LOOKBACK_SECONDS)


def evidence_of(node: Node, occurrence: Occurrence, victim: Holder, scene: Scene) -> Evidence:
    report = occurrence.report
    others = [
        holder for holding, holder in scene.holders.items() if holding is None or holding is not scene.victim
    ]
    if scene.victim:
        listed = scene.holders[scene.victim]
        victim = (
            replace(listed, role="victim")
            if not report
            else replace(
                victim,
                memory_bytes=listed.memory_bytes,
                growth_bytes=listed.growth_bytes,
                grew_seconds_ago=listed.grew_seconds_ago,
            )
        )
    elif scene.used is not None and _would_have_been_listed(node, occurrence, others):
        victim = replace(victim, memory_bytes=0)  # It failed to get even a context.
    elif (
        scene.usable and scene.used and scene.usable < 2 * (victim.pool_reserved_bytes or 0) <= 2 * scene.used
    ):
        # It is one of the others, but its own pools are most of the GPU whichever it is.
        victim, others = replace(victim, memory_bytes=victim.pool_reserved_bytes), []
    if (
        victim.pool_reserved_bytes is None
        and occurrence.framework == "pytorch"
        and report
        and report.framework
    ):
        victim = replace(victim, pool_reserved_bytes=0, pool_used_bytes=0)  # The agent reports no empty pool.
    return Evidence(
        victim=victim,
        siblings=[holder for holder in others if holder.role == "same_job"],
        neighbors=[holder for holder in others if holder.role != "same_job"],
        requested=report.requested_bytes if report else None,
        usable=scene.usable,
        free=scene.free,
        graph_bytes=occurrence.own_pools.graph if occurrence.own_pools else 0,
        trend=occurrence.trend,
        framework=occurrence.framework,
        allocator=report.allocator if report else None,
        outside_pool=bool(report and report.outside_pool),
    )


def _would_have_been_listed(node: Node, occurrence: Occurrence, others: list[Holder]) -> bool:
    """Its PID is one that the driver would show, and every size is known, so none of the others is it."""
    has_own_memory = bool(occurrence.own_pools and occurrence.own_pools.reserved)
    is_nameless = any(holder.pid and not holder.name for holder in others)
    is_matched = node.pid_match == "same" or (node.pid_match == "translated" and not is_nameless)
    has_sizes = all(holder.memory_bytes is not None for holder in others)
    return (
        bool(occurrence.victim and occurrence.victim.pid) and is_matched and has_sizes and not has_own_memory
    )
