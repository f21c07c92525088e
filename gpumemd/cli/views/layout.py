"""Lines and tables for a terminal.

They are made of rich's segments, which are never read as markup, and which lay out a thousand rows in a
fraction of the time that its tables take.
"""

import io
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.segment import Segment, SegmentLines
from rich.style import Style

from gpumemd.cli.text import printable, size_or_dash
from gpumemd.units import format_duration

StyledLine = list[Segment]
Cells = dict[str, StyledLine]

_GAP = 2
_ROOMY_SHARE = 6  # Text that is longer than a sixth of the width is cut before a column is dropped for it.
_SHORTEST_TEXT = 8
_UNLIMITED = sys.maxsize
_WIDE = 150


def styled(text: str, style: str = "") -> StyledLine:
    """All text comes through here, so that no name can carry a terminal escape."""
    return [Segment(text if text.isprintable() else printable(text), Style.parse(style) if style else None)]


def paragraph(text: str, width: int, style: str = "", indent: int = 0) -> list[StyledLine]:
    lines = textwrap.wrap(printable(text), max(width - indent, 1), break_on_hyphens=False)
    return [styled(" " * indent) + styled(line, style) for line in lines]


def is_narrow(width: int) -> bool:
    return width < _WIDE


def size_cell(size: int | None, width: int, style: str = "") -> StyledLine:
    """On a narrow terminal, 58.6G leaves room for names."""
    text = size_or_dash(size)
    return styled(text.replace(" ", "").removesuffix("iB") if is_narrow(width) else text, style)


def duration_cell(seconds: float | None, width: int, style: str = "") -> StyledLine:
    """On a narrow terminal, 2h5m."""
    text = "-" if seconds is None else format_duration(seconds)
    return styled(text.replace("min", "m").replace(" ", "") if is_narrow(width) else text, style)


class Column(NamedTuple):
    """On a narrow terminal, columns are dropped by falling `expendable`, and then text columns are cut."""

    title: str
    is_text: bool = False
    expendable: int = 0
    style: str = "bold"


def table(columns: Sequence[Column], rows: Iterable[Sequence[StyledLine]], width: int) -> list[StyledLine]:
    """The heading, and a line for each row."""
    cells = [[styled(column.title, column.style) for column in columns], *rows]
    natural = [max(Segment.get_line_length(row[i]) for row in cells) for i in range(len(columns))]
    widths = _fit(columns, natural, width)
    lines = []
    for row in cells:
        line: StyledLine = []
        for i, room in widths.items():
            spare = room - Segment.get_line_length(row[i])
            cell = row[i] if spare >= 0 else _cut(row[i], room)
            before = 0 if columns[i].is_text else max(spare, 0)
            line += [Segment(" " * before), *cell, Segment(" " * (max(spare, 0) - before + _GAP))]
        lines.append(line[:-1])
    return lines


def table_of(columns: Mapping[str, Column], rows: Iterable[Cells], width: int) -> list[StyledLine]:
    """For rows that name their cells. A column in which no row has a cell is left out."""
    rows = list(rows)
    keys = [key for key in columns if any(row.get(key) for row in rows)]
    return table([columns[key] for key in keys], ([row.get(key, []) for key in keys] for row in rows), width)


def _fit(columns: Sequence[Column], natural: Sequence[int], width: int) -> dict[int, int]:
    """The width of each column that is kept, by its index."""
    widths = dict(enumerate(natural))

    def excess(cut_to: int = _UNLIMITED) -> int:
        needs = (min(room, cut_to) if columns[i].is_text else room for i, room in widths.items())
        return sum(need + _GAP for need in needs) - _GAP - width

    for i in sorted(widths, key=lambda i: -columns[i].expendable):
        if columns[i].expendable and excess(cut_to=width // _ROOMY_SHARE) > 0:
            del widths[i]
    for _ in range(excess()):
        widest = max((i for i in widths if columns[i].is_text), key=widths.__getitem__, default=None)
        if widest is not None and widths[widest] > _SHORTEST_TEXT:
            widths[widest] -= 1
    return widths


def _cut(cell: StyledLine, room: int) -> StyledLine:
    """In the middle, since names often differ only at their end: "Slurm…b 4243"."""
    length, kept = Segment.get_line_length(cell), (room - 1) // 2
    head, _, tail = Segment.divide(cell, [kept, length - (room - 1 - kept), length])
    return [*head, Segment("…"), *tail]


def open_console() -> Console:
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(errors="replace")  # Not every locale has block characters.
    return Console()


def width_of(console: Console) -> int:
    """Nothing is cut or wrapped for a pipe, so that `grep` finds whole names and sentences."""
    return console.width if console.is_terminal else _UNLIMITED


def show(console: Console, lines: Iterable[StyledLine]) -> None:
    console.print(SegmentLines(lines, new_lines=True), end="", crop=False)
