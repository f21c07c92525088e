"""Asks a running job's agent what is in its memory."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from gpumemd.accounting.clients import TrackedClient
from gpumemd.accounting.joining import place
from gpumemd.accounting.node import Node
from gpumemd.daemon.admission import Admission
from gpumemd.errors import Refusal
from gpumemd.explanation import GpuContents, ProcessContents

if TYPE_CHECKING:
    from gpumemd.reports import Contents

_ANSWER_SECONDS = 10.0


def on_their_gpus(node: Node, contents: Contents) -> tuple[GpuContents, ...]:
    """An agent knows its GPUs by UUID only."""
    places = ((each, *place(node, each.uuid)) for each in contents.gpus)
    return tuple(replace(each, gpu=index, uuid=uuid) for each, index, uuid in places)


async def explain_process(
    node: Node, admission: Admission, pid: int, seconds: float | None, asker: TrackedClient | None
) -> ProcessContents:
    """With no `asker`, the request came with the token."""
    seats = (seat for seat in admission.seats.values() if seat.client.pid == pid)
    seat = next((seat for seat in seats if seat.client.report and seat.client.report.agent), None)
    if not (seat and seat.way_back):
        raise Refusal(
            404,
            f"no agent reports from PID {pid}: give the PID of a Python process that uses a GPU, "
            "started by `gpumemd run` or with the environment of `gpumemd inject`",
        )
    client = seat.client
    if asker and not admission.may_look_inside(asker, client.uid, client.owner):
        raise Refusal(403, f"PID {pid} belongs to another user")
    answer: Contents = await seat.way_back.ask(
        "explain", {"seconds": seconds}, (seconds or 0) + _ANSWER_SECONDS
    )
    if answer.error:
        raise Refusal(409, answer.error)
    return ProcessContents(pid, client.name, on_their_gpus(node, answer))
