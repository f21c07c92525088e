"""A job's record, and the sentences that sum it up."""

from collections.abc import Sequence

from gpumemd.accounting.jobs import ending_of
from gpumemd.accounting.tallies import JobTally, PlaceTally
from gpumemd.model import Job, JobGpu
from gpumemd.units import GIB, format_bytes, format_duration

_HOUR = 3600
_SHORTEST_JUDGED_SECONDS = 2  # In less, a process's first kernels may not have been sampled.
_CONTEXT_SECONDS, _CONTEXT_BUSY_SECONDS = 4, 0.25
_WORTH_TELLING = 0.9  # A need that is a larger share of the peak is as good as the peak.


def job_record(tally: JobTally, simulated: bool) -> Job:
    places = sorted(tally.places.values(), key=lambda place: (place.gpu, place.mig_uuid or ""))
    gpus, is_running = tuple(map(_on_gpu, places)), tally.ended_at is None
    processes = tuple(tally.processes.values())
    busy, measured = sum(each.busy_seconds for each in places), sum(each.measured_seconds for each in places)
    return Job(
        id=tally.id,
        name=tally.name,
        owner=tally.owner,
        running=is_running,
        started_at=tally.started_at,
        ended_at=tally.ended_at,
        ending=None if is_running else ending_of(tally),
        exit_status=None if is_running else tally.exit_status,
        process_count=tally.process_count,
        ranks=tuple(sorted({process.rank for process in processes if process.rank is not None})),
        processes=processes,
        incidents=tuple(tally.incidents),
        gpus=gpus,
        peak_gpu_bytes=tally.peak_gpu_bytes,
        mean_utilization_ratio=round(busy / measured, 4) if measured else None,
        gpu_hours=round(sum(place.held_seconds for place in places) / _HOUR, 6),
        gib_hours=round(sum(place.byte_seconds for place in places) / GIB / _HOUR, 6),
        peak_host_bytes=tally.peak_host_bytes,
        host_limit_bytes=tally.host_limit_bytes,
        host_measure=tally.host_measure,
        unwatched_seconds=round(tally.unwatched_seconds, 1) or None,
        summary=" ".join(filter(None, [_gpu_sentence(gpus, tally), _host_sentence(tally)])),
        simulated=simulated,
    )


def _only_made_a_context(place: PlaceTally) -> bool:
    """The driver books the making of a context as a moment's work."""
    return (
        place.busy_seconds < _CONTEXT_BUSY_SECONDS
        and place.last_busy_after <= _CONTEXT_SECONDS
        and place.held_seconds - place.last_busy_after >= _SHORTEST_JUDGED_SECONDS
    )


def _on_gpu(place: PlaceTally) -> JobGpu:
    measured = place.measured_seconds
    used = True if place.busy_seconds and not _only_made_a_context(place) else None
    if place.peak_bytes == 0 or (not used and measured >= _SHORTEST_JUDGED_SECONDS):
        used = bool(used)
    return JobGpu(
        gpu=place.gpu,
        uuid=place.uuid,
        mig_uuid=place.mig_uuid,
        capacity_bytes=place.capacity_bytes,
        peak_bytes=place.peak_bytes,
        peak_live_bytes=_at_most(place.peak_live_bytes, place.peak_bytes),
        needed_bytes=_at_most(place.needed_bytes or place.peak_bytes, place.peak_bytes),
        mean_utilization_ratio=round(place.busy_seconds / measured, 4) if measured else None,
        held_seconds=round(place.held_seconds, 1),
        idle_seconds=round(place.idle_seconds, 1) if measured else None,
        used=used,
    )


def _at_most(size: int | None, most: int | None) -> int | None:
    return size if size is None or most is None else min(size, most)


def _names(gpus: Sequence[JobGpu]) -> str:
    if any(gpu.mig_uuid for gpu in gpus):
        return f"a MIG instance of GPU {gpus[0].gpu}" if len(gpus) == 1 else f"{len(gpus)} MIG instances"
    *others, last = (str(gpu.gpu) for gpu in gpus)
    return f"GPUs {', '.join(others)} and {last}" if others else f"GPU {last}"


def _gpu_sentence(gpus: Sequence[JobGpu], tally: JobTally) -> str | None:
    held = [gpu for gpu in gpus if gpu.needed_bytes]
    held = [gpu for gpu in held if gpu.used is not False] or held
    clauses = []
    if held:
        largest = max(held, key=lambda gpu: gpu.needed_bytes or 0)
        needed, peak = largest.needed_bytes or 0, max(gpu.peak_bytes or 0 for gpu in held)
        has_pools = largest.peak_live_bytes is not None
        verb = "needed" if has_pools else "held"
        bound = "up to " if len(held) > 1 or not has_pools else ""
        if ending_of(tally) == "out_of_memory":
            verb, bound = "ran out of memory", "at "
        room = f" of {format_bytes(largest.capacity_bytes)}" if largest.capacity_bytes else ""
        need = f"{verb} {bound}{format_bytes(needed)}{room} on {'each of ' * (len(held) > 1)}{_names(held)}"
        if largest.peak_live_bytes is not None:
            overhead = format_bytes(max(needed - largest.peak_live_bytes, 0))
            cached = (
                f"; with its cache it held {format_bytes(peak)}" if needed < _WORTH_TELLING * peak else ""
            )
            need += f" ({format_bytes(largest.peak_live_bytes)} live and {overhead} of overhead{cached})"
        clauses.append(need)
    if unused := [gpu for gpu in gpus if gpu.used is False]:
        only_held = any(gpu in held for gpu in unused)
        when = " while it was watched" * (tally.unwatched_seconds >= 1)
        clauses.append(f"never used {_names(unused)}{' to run a kernel' * only_held}{when}")
    return f"It {', and '.join(clauses)}." if clauses else None


def _host_sentence(tally: JobTally) -> str | None:
    peak, limit, clauses = tally.peak_host_bytes, tally.host_limit_bytes, []
    if peak:
        share = f", {peak / limit:.0%} of its limit of {format_bytes(limit)}" if limit else ""
        # The last rise before a kill falls between two readings, so the peak would show room to spare.
        was_killed = tally.ending == "out_of_host_memory"
        verb = "ran out, and its highest reading was" if was_killed else "peaked at"
        clauses.append(f"its host memory {verb} {format_bytes(peak)}{share}")
    unwatched = f"{format_duration(tally.unwatched_seconds)} of its life went unwatched"
    if tally.ended_unseen:
        clauses.append(f"it ended while no daemon ran, so up to {unwatched}")
    elif tally.unwatched_seconds >= 1:
        clauses.append(unwatched)
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}." if sentence else None
