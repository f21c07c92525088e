"""The lines of `gpumemd top`, for one node or several."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpumemd.accounting.rows import ViewSnapshot
from gpumemd.accounting.wording import STORE_DOWN
from gpumemd.cli.text import SIMULATED, local_time, size_or_dash
from gpumemd.cli.views.bar import legend
from gpumemd.cli.views.gpu_table import gpu_remarks, gpu_table
from gpumemd.cli.views.layout import StyledLine, paragraph, styled
from gpumemd.cli.views.narrowing import Narrowing
from gpumemd.cli.views.nodes import Answer, Survey
from gpumemd.cli.views.orders import RowOrder
from gpumemd.cli.views.process_table import NodeRow, process_table
from gpumemd.units import counted

_GRACE_SECONDS = 2
_ALARM = "bold white on red"


class Overview(NamedTuple):
    """`status` stays in view while the rest scrolls. The first line of `processes` is its heading."""

    status: list[StyledLine]
    gpus: list[StyledLine]
    processes: list[StyledLine]


def host_name(snapshot: ViewSnapshot) -> str | None:
    return snapshot.host.name


def overview(found: Survey[ViewSnapshot], narrowing: Narrowing, order: RowOrder, width: int) -> Overview:
    shown = [replace(each, value=narrowing.apply(each.value)) for each in found.answers]
    legend_line = [styled(" " * 5) + legend()] if any(each.value.gpus for each in shown) else []
    status = list(_title(found, narrowing, width))
    gpus: list[StyledLine] = []
    for whole, part in zip(found.answers, shown, strict=True):
        alarms = list(_alarms(found, whole, width))
        table, remarks = gpu_table(part.value, width), list(gpu_remarks(part.value, width))
        if found.is_of_several:
            heading = styled(whole.node, "bold cyan") + styled(f"  {_host_memory(whole.value)}", "dim")
            gpus += [heading, *alarms, *table, *remarks, []]
        else:
            status += alarms
            gpus += [*table, *legend_line, *remarks, []]
    if found.is_of_several:
        gpus[-1:] = [*legend_line, []]

    rows = [
        NodeRow(each.node if found.is_of_several else None, row)
        for each in shown
        for row in each.value.rows or ()
    ]
    processes = process_table(rows, order, width) if rows else [styled(_why_empty(found, narrowing), "dim")]
    return Overview([*status, []], gpus, processes)


def _title(found: Survey[ViewSnapshot], narrowing: Narrowing, width: int) -> Iterator[StyledLine]:
    first = found.answers[0]
    window = f"peaks of {first.value.peak_window_seconds:g} s"
    if found.is_of_several:
        name, facts = counted(len(found.answers), "node"), []
        facts += [window] * (len({each.value.peak_window_seconds for each in found.answers}) == 1)
    else:
        name, facts = first.node, [_host_memory(first.value), window]
    clock = local_time(max(each.value.time for each in found.answers), "%H:%M:%S")
    while facts and len("  ".join(["gpumemd", name, clock, *facts])) > width:
        facts.pop()
    yield (
        styled("gpumemd  ", "bold")
        + styled(name, "bold cyan")
        + styled("  ".join(["", clock, *facts]), "dim")
    )
    if narrowing:
        yield from paragraph(f"Only {narrowing}.", width, "cyan")
    if any(each.value.simulated for each in found.answers):
        yield from paragraph(SIMULATED, width, "bold magenta")
    if found.is_of_several and found.unanswered:
        yield from paragraph(
            f"No answer from {', '.join(each.node for each in found.unanswered)}.", width, _ALARM
        )


def _host_memory(snapshot: ViewSnapshot) -> str:
    host = snapshot.host
    return f"host {size_or_dash(host.available_bytes)} of {size_or_dash(host.capacity_bytes)} available"


def _alarms(found: Survey[ViewSnapshot], answer: Answer[ViewSnapshot], width: int) -> Iterator[StyledLine]:
    snapshot = answer.value
    for each in found.unanswered:
        if each.url == answer.url:
            yield from paragraph(f"STALE: these are the last figures, as {each.error}", width, _ALARM)
    age = None if snapshot.sampled_at is None else snapshot.time - snapshot.sampled_at
    if snapshot.note:
        yield from paragraph(f"NVML is down: {snapshot.note}", width, "bold red")
    elif age is None:
        yield from paragraph("The first sample is still being taken.", width, "yellow")
    elif age > snapshot.interval_seconds + _GRACE_SECONDS:
        yield from paragraph(f"STALE: the last sample is {age:.0f} s old.", width, "bold yellow")
    elif not snapshot.gpus:
        yield from paragraph("The driver lists no GPU.", width, "yellow")
    if not snapshot.store_up:
        yield from paragraph(STORE_DOWN, width, "yellow")


def _why_empty(found: Survey[ViewSnapshot], narrowing: Narrowing) -> str:
    if narrowing:
        return "No process matches."
    is_known = not found.unanswered and all(
        each.value.nvml_up and not any(gpu.note for gpu in each.value.gpus) for each in found.answers
    )
    return "No process is on a GPU." if is_known else "No process is known."
