"""Explanations as plain lines."""

from collections.abc import Sequence

from gpumemd.accounting import explanation_rows
from gpumemd.accounting.explanation_rows import Passage, SizedText
from gpumemd.cli.text import printable
from gpumemd.explanation import ProcessContents
from gpumemd.model import Incident
from gpumemd.units import GIB, format_bytes


def failure_lines(incident: Incident, most: int | None = None) -> list[str]:
    passage = explanation_rows.of_failure(incident, most)
    return _lines(passage) if passage else []


def process_lines(process: ProcessContents) -> list[str]:
    return [line for passage in explanation_rows.of_process(process) for line in _lines(passage)]


def _lines(passage: Passage) -> list[str]:
    sizes = ["+" * passage.are_gains + format_bytes(row.size_bytes) for row in passage.rows]
    width = max(map(len, sizes), default=0)
    rows = (f"{size:>{width}}  {row.text}" for size, row in zip(sizes, passage.rows, strict=True))
    indented = filter(None, (_roles(passage.roles), *rows, *passage.notes))
    return [printable(line) for line in (passage.heading, *(f"  {line}" for line in indented))]


def _roles(roles: Sequence[SizedText]) -> str:
    texts = [f"{role.text} {format_bytes(role.size_bytes)}" for role in roles]
    if all(GIB <= role.size_bytes < 1000 * GIB for role in roles):
        texts[1:] = (text.removesuffix(" GiB") for text in texts[1:])
    return ", ".join(texts)
