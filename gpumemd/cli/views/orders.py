"""The orders in which `top` can list its rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from gpumemd.accounting.rows import ProcessRow

T = TypeVar("T")


class SortKey(NamedTuple):
    """`column` is the one that shows the figure."""

    column: str
    value: Callable[[ProcessRow], Any]
    largest_first: bool = True


def _job(row: ProcessRow) -> str | None:
    """Padded, so that Slurm job 99 comes before 100."""
    return row.owner.pod or (row.owner.slurm_job and row.owner.slurm_job.zfill(20)) or row.job_id


SORT_KEYS = {
    "gpu": SortKey("gpu", lambda row: 0, False),  # As they are served.
    "pid": SortKey("pid", lambda row: row.pid, False),
    "name": SortKey("name", lambda row: row.name and row.name.casefold(), False),
    "user": SortKey("user", lambda row: row.owner.user, False),
    "job": SortKey("job", _job, False),
    "memory": SortKey("memory", lambda row: row.memory_bytes),
    "live": SortKey("live", lambda row: row.live_bytes),
    "cached": SortKey("cached", lambda row: row.cached_bytes),
    "outside": SortKey("outside", lambda row: row.outside_bytes),
    "peak": SortKey("peak", lambda row: row.peak_bytes),
    "growth": SortKey("growth", lambda row: row.growth_bytes_per_minute),
    "host": SortKey("host", lambda row: row.host_rss_bytes),
    "busy": SortKey("busy", lambda row: row.utilization_ratio),
    "idle": SortKey("busy", lambda row: row.idle_seconds),
}


class RowOrder(NamedTuple):
    by: str = "gpu"
    reverse: bool = False

    def step(self, steps: int) -> "RowOrder":
        names = list(SORT_KEYS)
        return RowOrder(names[(names.index(self.by) + steps) % len(names)])

    def sort(self, items: Iterable[T], row_of: Callable[[T], ProcessRow]) -> list[T]:
        """What is not known comes last, whichever the direction."""
        key = SORT_KEYS[self.by]
        valued = [(key.value(row_of(item)), item) for item in items]
        known = sorted(
            (pair for pair in valued if pair[0] is not None),
            key=lambda pair: pair[0],
            reverse=key.largest_first,
        )
        unknown = [pair for pair in valued if pair[0] is None]
        return [item for _, item in (known[::-1] if self.reverse else known) + unknown]
