"""Turns a snapshot into the body of /metrics."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from prometheus_client import metrics_core
from prometheus_client.exposition import choose_encoder
from prometheus_client.samples import Sample

from gpumemd.model import Snapshot
from gpumemd.web.metric_table import PREFIX, TABLE, Metric
from gpumemd.web.scopes import Labels, Scopes

Row = tuple[Labels, float]

_OPENMETRICS_END = b"# EOF\n"


class _Family(NamedTuple):
    """One metric as a collector for prometheus-client."""

    metric: Metric
    rows: list[Row]

    def collect(self) -> Iterator[metrics_core.Metric]:
        name = PREFIX + self.metric.name
        family = metrics_core.Metric(name.removesuffix("_total"), self.metric.help, self.metric.type)
        family.samples = [Sample(name, labels, value) for labels, value in self.rows]
        yield family


def _rows(metric: Metric, records: list[tuple[Labels, Any]]) -> list[Row]:
    read = attrgetter(metric.source) if isinstance(metric.source, str) else metric.source
    rows = [(labels, value) for labels, record in records if (value := read(record)) is not None]
    if metric.by:
        return [(labels | {metric.by: key}, value) for labels, parts in rows for key, value in parts.items()]
    return rows


class Exposition:
    """Encoding is most of a scrape's cost, so a metric whose rows did not change is not encoded again."""

    def __init__(self, max_pids: int) -> None:
        self._max_pids = max_pids
        self._snapshot: Snapshot | None = None
        self._families: list[_Family] = []
        self._encoded: dict[tuple[bool, str], tuple[list[Row], bytes]] = {}

    def render(self, snapshot: Snapshot, accept: str) -> tuple[bytes, str]:
        """The body and its content type."""
        if snapshot is not self._snapshot:
            self._snapshot, self._families = snapshot, list(self._collect(snapshot))
        encode, content_type = choose_encoder(accept)
        is_openmetrics = "openmetrics" in content_type
        parts = []
        for family in self._families:
            key = is_openmetrics, family.metric.name
            rows, text = self._encoded.get(key, (None, b""))
            if rows is not family.rows and rows != family.rows:
                text = encode(family).removesuffix(_OPENMETRICS_END)
            self._encoded[key] = family.rows, text
            parts.append(text)
        return b"".join(parts) + (_OPENMETRICS_END if is_openmetrics else b""), content_type

    def _collect(self, snapshot: Snapshot) -> Iterator[_Family]:
        scopes = Scopes(snapshot, self._max_pids)
        for group in TABLE:
            records = list(getattr(scopes, group.scope)())
            yield from (_Family(metric, rows) for metric in group.metrics if (rows := _rows(metric, records)))
