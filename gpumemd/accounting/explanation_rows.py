"""Explanations in words, for the terminal and the page. They work with or without their private part."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from gpumemd.explanation import (
    LEAST_KEPT,
    Explanation,
    JobInternals,
    LinesObstacle,
    LineUsage,
    PeakByLine,
    Phase,
    ProcessContents,
    RecordedGrowth,
    SourceLine,
    TensorHolder,
)
from gpumemd.model import Incident
from gpumemd.units import counted, format_bytes

_PHASES: dict[Phase | None, str] = {
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer_step": " in the optimizer step",
    "loading": " while loading the model",
    None: "",
}
_OBSTACLES: dict[LinesObstacle, str] = {
    "own_recording": "the job records its memory itself, and that was left alone",
    "async_allocator": "PyTorch records nothing with backend:cudaMallocAsync",
    "too_many_blocks": "listing so many blocks would hold the job for too long",
}
_CUT_SHORT = "There were too many tensors to count in time, so holders are larger than shown."
_PRIVATE = "Names and lines are for the job's user and root on that node, and for the token."


@dataclass(frozen=True, slots=True)
class SizedText:
    size_bytes: int
    text: str


@dataclass(frozen=True, slots=True)
class Passage:
    """`rows` are holders and lines. With `are_gains`, their sizes are what they grew by."""

    heading: str
    roles: tuple[SizedText, ...] = ()
    rows: tuple[SizedText, ...] = ()
    notes: tuple[str, ...] = ()
    are_gains: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ViewIncident(Incident):
    passage: Passage | None = None


def with_passage(incident: Incident) -> ViewIncident:
    known = {field.name: getattr(incident, field.name) for field in fields(Incident)}
    return ViewIncident(**known, passage=of_failure(incident))


def of_failure(incident: Incident, most: int | None = None) -> Passage | None:
    """Where it failed, and what was in the memory. `most` limits the holders, and the lines."""
    if not (explanation := incident.explanation):
        return None
    asking = f", asking for {format_bytes(incident.requested_bytes)}" if incident.requested_bytes else ""
    failed = "caught a failed allocation" if incident.fatal is False else "ran out of memory"
    who, gpu = _who(incident.name, incident.pid), _gpu(incident.gpu, incident.uuid)
    return _of_moment(f"{who} {failed} on {gpu}{_moment(explanation)}{asking}.", explanation, most)


def of_process(process: ProcessContents) -> Iterator[Passage]:
    who = _who(process.name, process.pid)
    if not process.gpus:
        yield Passage(f"{who} has no GPU memory of PyTorch or JAX, the two that can be explained.")
    for each in process.gpus:
        gpu = _gpu(each.gpu, each.uuid)
        if found := each.explanation:
            live = format_bytes(found.roles.live_bytes) if found.roles else "memory"
            yield _of_moment(f"{who} has {live} live on {gpu}{_moment(found)}.", found)
        if each.growth:
            yield _of_growth(who, gpu, each.growth)
        if each.peak:
            yield _of_peak(who, gpu, each.peak)


def _who(name: str | None, pid: int | None) -> str:
    return (name or "A process") + (f" (PID {pid})" if pid else "")


def _gpu(index: int | None, uuid: str | None) -> str:
    return (uuid or "a GPU") if index is None else f"GPU {index}"


def _moment(explanation: Explanation) -> str:
    where = explanation.private and explanation.private.where
    return _PHASES[explanation.phase] + (f", at {where}" if where else "")


def _of_moment(heading: str, explanation: Explanation, most: int | None = None) -> Passage:
    private = explanation.private or JobInternals()
    rows = (*map(_holder_row, private.holders[:most]), *map(_line_row, private.lines[:most]))
    notes = (_CUT_SHORT,) * explanation.cut_short + (_PRIVATE,) * (not explanation.private)
    return Passage(heading, _roles(explanation), rows, notes)


def _of_growth(who: str, gpu: str, growth: RecordedGrowth) -> Passage:
    change = f"grew by {format_bytes(growth.grown_bytes)}" if growth.grown_bytes else "did not grow"
    private = growth.private or JobInternals()
    rows = (*map(_line_row, private.lines), *map(_holder_row, private.holders))
    heading = f"{who} {change} on {gpu} in {growth.seconds:g} s."
    return Passage(heading, (), rows, _obstacle(growth.obstacle), are_gains=True)


def _of_peak(who: str, gpu: str, peak: PeakByLine) -> Passage:
    rest = _unless_empty(
        {
            "other lines": peak.other_lines_bytes,
            "the allocator's rounding": peak.rounding_bytes,
            "not seen": peak.unseen_bytes,
        }
    )
    rows = (*map(_line_row, peak.private.lines), *rest) if peak.private else ()
    heading = f"{who} had {format_bytes(peak.peak_bytes)} live at its peak on {gpu}."
    return Passage(heading, (), rows, _obstacle(peak.obstacle))


def _unless_empty(sizes: dict[str, int]) -> tuple[SizedText, ...]:
    return tuple(SizedText(size, name) for name, size in sizes.items() if size)


def _roles(explanation: Explanation) -> tuple[SizedText, ...]:
    if not (roles := explanation.roles):
        return ()
    return _unless_empty(
        {
            "parameters": roles.parameters_bytes,
            "gradients": roles.gradients_bytes,
            "optimizer": roles.optimizer_bytes,
            "saved for backward": roles.saved_for_backward_bytes,
            "arrays" if explanation.framework == "jax" else "other tensors": roles.other_tensors_bytes,
            "CUDA graphs": roles.cuda_graphs_bytes,
            "not seen": roles.unseen_bytes,
        }
    )


def _holder_row(holder: TensorHolder) -> SizedText:
    if holder.items is None:
        what = "a tensor" + (f" of {' x '.join(map(str, holder.shape))}" if holder.shape else "")
        what += " elements" if len(holder.shape or ()) == 1 else ""
    else:
        what = f"a {holder.kind} of {counted(holder.items, 'item')}"
    keeps_graphs = holder.graphs >= LEAST_KEPT and not holder.in_pass
    graphs = f" with {holder.graphs} autograd graphs" if keeps_graphs else ""
    return SizedText(holder.size_bytes, f"{holder.name}, {what}{graphs}{_scope(holder.where)}")


def _scope(where: SourceLine | None) -> str:
    if not where:
        return ""
    return f", in {where.file}" if where.function == "<module>" else f", in {where.function} ({where})"


def _line_row(line: LineUsage) -> SizedText:
    if not line.where:
        return SizedText(line.size_bytes, "no line: made in backward, or before recording began")
    function = "" if line.where.function == "<module>" else f" in {line.where.function}"
    return SizedText(line.size_bytes, f"{line.where}{function}, {counted(line.blocks, 'allocation')}")


def _obstacle(obstacle: LinesObstacle | None) -> tuple[str, ...]:
    return (f"Lines are missing: {_OBSTACLES[obstacle]}.",) if obstacle else ()
