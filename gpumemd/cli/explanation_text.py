"""Explanations as plain lines. They work with or without a record's private part."""

from gpumemd.cli.text import printable
from gpumemd.explanation import (
    LEAST_KEPT,
    Explanation,
    JobInternals,
    LinesObstacle,
    LineUsage,
    PeakByLine,
    Phase,
    RecordedGrowth,
    Roles,
    SourceLine,
    TensorHolder,
)
from gpumemd.units import GIB, format_bytes

_SHOWN_AT_A_FAILURE = 3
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


def failure_lines(
    who: str, gpu: str, explanation: Explanation, requested_bytes: int | None, advice: str | None
) -> list[str]:
    """`who` is such as "train.py (PID 4711)", and `gpu` such as "GPU 0"."""
    asking = f", asking for {format_bytes(requested_bytes)}" if requested_bytes else ""
    heading = f"{who} ran out of memory on {gpu}{_moment(explanation)}{asking}."
    return _printable(
        heading, *content_lines(explanation, _SHOWN_AT_A_FAILURE), *([advice] if advice else [])
    )


def present_lines(who: str, gpu: str, explanation: Explanation) -> list[str]:
    live = format_bytes(explanation.roles.live_bytes) if explanation.roles else "memory"
    return _printable(f"{who} has {live} live on {gpu}{_moment(explanation)}.", *content_lines(explanation))


def growth_lines(who: str, gpu: str, growth: RecordedGrowth) -> list[str]:
    change = f"grew by {format_bytes(growth.grown_bytes)}" if growth.grown_bytes > 0 else "did not grow"
    private = growth.private or JobInternals()
    rows = [*map(_line_row, private.lines), *map(_holder_row, private.holders)]
    heading = f"{who} {change} on {gpu} in {growth.seconds:g} s."
    return _printable(heading, *_table(rows, "+"), *_obstacle(growth.obstacle))


def peak_lines(who: str, gpu: str, peak: PeakByLine) -> list[str]:
    rest = (
        (peak.other_lines_bytes, "other lines"),
        (peak.rounding_bytes, "the allocator's rounding"),
        (peak.unseen_bytes, "not seen"),
    )
    rows = [*map(_line_row, peak.private.lines), *(row for row in rest if row[0])] if peak.private else []
    heading = f"{who} had {format_bytes(peak.peak_bytes)} live at its peak on {gpu}."
    return _printable(heading, *_table(rows), *_obstacle(peak.obstacle))


def content_lines(explanation: Explanation, most: int | None = None) -> list[str]:
    """The indented part: the roles, then the largest holders and lines."""
    private = explanation.private or JobInternals()
    lines = _table([*map(_holder_row, private.holders[:most]), *map(_line_row, private.lines[:most])])
    if explanation.roles and explanation.roles.live_bytes:
        lines.insert(0, "  " + _roles(explanation.roles, explanation.framework == "jax"))
    if explanation.cut_short:
        lines.append("  There were too many tensors to count in time, so holders are larger than shown.")
    return _printable(*lines)


def _moment(explanation: Explanation) -> str:
    where = explanation.private and explanation.private.where
    return _PHASES[explanation.phase] + (f", at {where}" if where else "")


def _roles(roles: Roles, are_arrays: bool) -> str:
    sizes = {
        "parameters": roles.parameters_bytes,
        "gradients": roles.gradients_bytes,
        "optimizer": roles.optimizer_bytes,
        "saved for backward": roles.saved_for_backward_bytes,
        "arrays" if are_arrays else "other tensors": roles.other_tensors_bytes,
        "CUDA graphs": roles.cuda_graphs_bytes,
        "not seen": roles.unseen_bytes,
    }
    shown = {name: size for name, size in sizes.items() if size}
    all_in_gib = all(GIB <= size < 1000 * GIB for size in shown.values())
    first, *others = (f"{name} {format_bytes(size)}" for name, size in shown.items())
    return ", ".join([first, *(text.removesuffix(" GiB") if all_in_gib else text for text in others)])


def _holder_row(holder: TensorHolder) -> tuple[int, str]:
    if holder.items is None:
        what = "a tensor" + (f" of {' x '.join(map(str, holder.shape))}" if holder.shape else "")
    else:
        what = f"a {holder.kind} of {_count(holder.items, 'item')}"
    graphs = (
        f" with {holder.graphs} autograd graphs" if holder.graphs >= LEAST_KEPT and not holder.in_pass else ""
    )
    return holder.size_bytes, f"{holder.name}, {what}{graphs}{_scope(holder.where)}"


def _scope(where: SourceLine | None) -> str:
    if not where:
        return ""
    return f", in {where.file}" if where.function == "<module>" else f", in {where.function} ({where})"


def _line_row(line: LineUsage) -> tuple[int, str]:
    if not line.where:
        return line.size_bytes, "no line: made in backward, or before recording began"
    function = "" if line.where.function == "<module>" else f" in {line.where.function}"
    return line.size_bytes, f"{line.where}{function}, {_count(line.blocks, 'allocation')}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _table(rows: list[tuple[int, str]], sign: str = "") -> list[str]:
    sizes = [sign + format_bytes(size) for size, _ in rows]
    width = max(map(len, sizes), default=0)
    return [f"  {size:>{width}}  {text}" for size, (_, text) in zip(sizes, rows, strict=True)]


def _obstacle(obstacle: LinesObstacle | None) -> list[str]:
    return [f"Lines are missing: {_OBSTACLES[obstacle]}."] if obstacle else []


def _printable(*lines: str) -> list[str]:
    return [printable(line) for line in lines]
