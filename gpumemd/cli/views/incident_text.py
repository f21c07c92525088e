"""The lines of `gpumemd incidents`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpumemd.accounting.wording import CAUSES, KINDS, ROLES, KindWording
from gpumemd.cli.explanation_text import failure_lines
from gpumemd.cli.text import SIMULATED, local_time, or_dash, owner_or_dash, size_or_dash
from gpumemd.cli.views.layout import Column, StyledLine, paragraph, styled, table
from gpumemd.model import Holder, Incident

_LIST_COLUMNS = [
    *(Column(title, is_text=True) for title in ("ID", "TIME", "WHAT")),
    Column("GPU"),
    Column("COUNT"),
    Column("CAUSE", is_text=True),
]
_HOLDER_COLUMNS = [
    Column("", is_text=True),
    Column("PID"),
    Column("PROCESS", is_text=True),
    Column("OWNER", is_text=True, expendable=1),
    *map(Column, ("MEMORY", "GREW BY", "LIVE", "CACHED")),
    Column("THE MINUTE BEFORE", expendable=2),
]
_LEVELS = "▁▂▃▄▅▆▇█"
_SPARK_CELLS, _SECONDS_PER_CELL = 20, 3


def _kind(incident: Incident) -> KindWording:
    outcome = {True: "fatal", False: "caught", None: ""}[incident.fatal]
    return KINDS.get(f"{incident.kind} {outcome}", KINDS[incident.kind])


def _colour(incident: Incident) -> str:
    return "red" if _kind(incident).grave else "yellow"


def listing(incidents: Sequence[Incident], width: int) -> Iterator[StyledLine]:
    """A row for each, with its verdict below."""
    rows = [
        [
            styled(incident.id, "bold"),
            styled(local_time(incident.time)),
            styled(_kind(incident).name, _colour(incident)),
            styled(or_dash(incident.gpu)),
            styled(str(incident.count)),
            styled(CAUSES[incident.cause].short) + styled("  SIMULATED" * incident.simulated, "bold magenta"),
        ]
        for incident in incidents
    ]
    heading, *lines = table(_LIST_COLUMNS, rows, width)
    yield heading
    for incident, line in zip(incidents, lines, strict=True):
        yield line
        yield from paragraph(incident.verdict, width, indent=2)
        yield from paragraph(incident.advice or "", width, "cyan", indent=2)
        yield []


def account(incident: Incident, daemon_url: str, width: int) -> Iterator[StyledLine]:
    """The verdict, and the figures behind it."""
    yield styled(f"Incident {incident.id}", "bold") + styled(f"  {_kind(incident).name}", _colour(incident))
    if incident.simulated:
        yield from paragraph(SIMULATED, width, "bold magenta")
    yield []
    yield from paragraph(incident.verdict, width, "bold")
    yield from _explanation(incident, width)
    yield from paragraph(incident.advice or "", width, "cyan")
    yield []
    repeats = f", {incident.count} times until {local_time(incident.last_time)}" if incident.count > 1 else ""
    used, capacity, free = map(
        size_or_dash, (incident.used_bytes, incident.capacity_bytes, incident.free_bytes)
    )
    facts = {
        "Time": local_time(incident.time) + repeats,
        "GPU": "  ".join(str(name) for name in (incident.gpu, incident.uuid) if name is not None) or "-",
        "MIG": incident.mig_uuid,
        "Outcome": _kind(incident).outcome,
        "Cause": CAUSES[incident.cause].short,
        "Requested": size_or_dash(incident.requested_bytes),
        "Used": f"{used} of {capacity}",
        "Free": free,
        "Page": f"{daemon_url}/#incident/{incident.id}",
    }
    yield from (styled(f"{name:<11}", "dim") + styled(fact) for name, fact in facts.items() if fact)
    if incident.holders:
        yield []
        sparklines = _sparklines(incident)
        rows = ([*_holder_cells(incident, each), sparklines.get(each.pid, [])] for each in incident.holders)
        yield from table(_HOLDER_COLUMNS, rows, width)


def _explanation(incident: Incident, width: int) -> Iterator[StyledLine]:
    if not incident.explanation:
        return
    heading, *rows = failure_lines(incident)
    yield []
    yield from paragraph(heading, width)
    for row in rows:
        yield from [styled(row)] if len(row) <= width else paragraph(row.strip(), width, indent=2)
    yield []


def _holder_cells(incident: Incident, holder: Holder) -> list[StyledLine]:
    role = []
    if holder.role == "victim":
        role = styled(_kind(incident).victim, f"bold {_colour(incident)}")
    elif holder.role:
        role = styled(ROLES[holder.role], "bold yellow" if holder.role == "culprit" else "dim")
    rank = "" if holder.rank is None else f" rank {holder.rank}"
    live, reserved = holder.pool_used_bytes, holder.pool_reserved_bytes
    cached = None if live is None or reserved is None else reserved - live
    return [
        role,
        styled(or_dash(holder.pid)),
        styled(holder.name or ("-" if holder.pid else "unattributed")) + styled(rank, "dim"),
        styled(owner_or_dash(holder.owner)),
        *(styled(size_or_dash(size)) for size in (holder.memory_bytes, holder.growth_bytes, live, cached)),
    ]


def _sparklines(incident: Incident) -> dict[int | None, StyledLine]:
    """By PID. Each cell is the maximum of its seconds, and all share one scale."""
    maxima: dict[int | None, dict[int, int]] = defaultdict(dict)
    for series in incident.timeline or ():
        for second, size in enumerate(series.bytes, series.start):
            if series.kind == "process" and size is not None:
                cells, age = maxima[series.pid], max(int(incident.time) - second, 0) // _SECONDS_PER_CELL
                cells[age] = max(cells.get(age, 0), size)
    scale = max((size for cells in maxima.values() for size in cells.values()), default=0) or 1

    def glyph(size: int | None) -> str:
        return " " if size is None else _LEVELS[round(size / scale * (len(_LEVELS) - 1))]

    return {
        pid: styled("".join(glyph(cells.get(age)) for age in reversed(range(_SPARK_CELLS))), "blue")
        for pid, cells in maxima.items()
    }
