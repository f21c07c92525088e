"""Turns a snapshot into the body of /metrics.

prometheus-client picks the format and writes each metric's head. The samples are written here, because it
would sort and escape a pool's labels once for each metric, which takes seconds with the most pools allowed.
"""

import gzip
import time
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from prometheus_client import metrics_core
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from gpumemd.snapshot import Snapshot
from gpumemd.web.metric_table import PREFIX, TABLE, Metric
from gpumemd.web.scopes import Labels, Scopes

_OPENMETRICS_END = b"# EOF\n"
_COSTLY_SECONDS = 0.05
_REUSE_SECONDS = 1.0


class _Head(NamedTuple):
    """A metric without samples, as a collector for prometheus-client."""

    metric: Metric

    def collect(self) -> Iterator[metrics_core.Metric]:
        name = PREFIX + self.metric.name.removesuffix("_total")
        yield metrics_core.Metric(name, self.metric.help, self.metric.type)


class _Family(NamedTuple):
    """One metric's samples: their labels and values, and the lines that those make."""

    labels: list[str]
    values: list[Any]
    text: bytes


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def _pairs(labels: Labels) -> list[str]:
    return [f'{name}="{_escaped(labels[name])}"' for name in sorted(labels)]


def _braced(labels: Labels) -> str:
    return f"{{{','.join(_pairs(labels))}}}" if labels else ""


def _split(by: str, wholes: Iterable[tuple[Labels, dict[str, Any] | None]]) -> tuple[list[str], list[Any]]:
    """A sample for each key of each dict, which becomes the label `by`."""
    texts: list[str] = []
    values: list[Any] = []
    for labels, parts in wholes:
        if parts:
            pairs, position = _pairs(labels), sum(name < by for name in labels)
            before = ",".join([*pairs[:position], f'{by}="'])
            after = ",".join(['"', *pairs[position:]])
            texts += [f"{{{before}{_escaped(key)}{after}}}" for key in parts]
            values += parts.values()
    return texts, values


class Exposition:
    """Scrapes of one snapshot share a body, and a metric that did not change is not encoded again."""

    def __init__(self, take_snapshot: Callable[[], Snapshot], max_pids: int) -> None:
        self._take_snapshot, self._max_pids = take_snapshot, max_pids
        self._snapshot: Snapshot | None = None
        self._reuse_until = 0.0
        self._families: dict[Metric, _Family] = {}
        self._label_texts: dict[tuple[tuple[str, str], ...], str] = {}
        self._heads: dict[tuple[Metric, bool], bytes] = {}
        self._bodies: dict[tuple[bool, bool], bytes] = {}

    def render(self, accept: str, gzipped: bool) -> tuple[bytes, dict[str, str]]:
        """The body and its headers."""
        began = time.thread_time()
        if (
            time.monotonic() >= self._reuse_until
            and (snapshot := self._take_snapshot()) is not self._snapshot
        ):
            self._bodies.clear()
            self._families, self._snapshot = dict(self._collect(snapshot)), snapshot
            # Each report brings a new snapshot, so a burst of scrapes could otherwise fill the loop.
            if time.thread_time() - began > _COSTLY_SECONDS:
                self._reuse_until = time.monotonic() + _REUSE_SECONDS
        encode, content_type = choose_encoder(accept)
        is_openmetrics = "openmetrics" in content_type
        if (is_openmetrics, gzipped) not in self._bodies:
            body = b"".join(self._parts(encode, is_openmetrics))
            self._bodies[is_openmetrics, gzipped] = gzip.compress(body, 1) if gzipped else body
        headers = {"Content-Type": content_type, "Vary": "Accept-Encoding"}
        if gzipped:
            headers["Content-Encoding"] = "gzip"
        return self._bodies[is_openmetrics, gzipped], headers

    def _parts(self, encode: Callable[[Any], bytes], is_openmetrics: bool) -> Iterator[bytes]:
        for metric, family in self._families.items():
            if family.text:
                if (metric, is_openmetrics) not in self._heads:
                    self._heads[metric, is_openmetrics] = encode(_Head(metric)).removesuffix(_OPENMETRICS_END)
                yield self._heads[metric, is_openmetrics]
                yield family.text
        if is_openmetrics:
            yield _OPENMETRICS_END

    def _collect(self, snapshot: Snapshot) -> Iterator[tuple[Metric, _Family]]:
        scopes = Scopes(snapshot, self._max_pids)
        known, self._label_texts = self._label_texts, {}

        def text_of(labels: Labels) -> str:
            key = tuple(labels.items())
            self._label_texts[key] = text = known.get(key) or _braced(labels)
            return text

        for group in TABLE:
            scope = list(getattr(scopes, group.scope)())
            texts = [text_of(labels) for labels, _ in scope]
            for metric in group.metrics:
                read = attrgetter(metric.source) if isinstance(metric.source, str) else metric.source
                if metric.by:
                    samples = _split(metric.by, ((labels, read(record)) for labels, record in scope))
                else:
                    samples = texts, [read(record) for _, record in scope]
                yield metric, self._family(metric, *samples)

    def _family(self, metric: Metric, labels: list[str], values: list[Any]) -> _Family:
        last = self._families.get(metric)
        if last and last.values == values and last.labels == labels:
            return _Family(labels, values, last.text)
        name = PREFIX + metric.name
        numbers = {value: floatToGoString(value) for value in set(values) - {None}}  # type: ignore[no-untyped-call]
        lines = [
            f"{name}{text} {numbers[value]}\n"
            for text, value in zip(labels, values, strict=True)
            if value is not None
        ]
        return _Family(labels, values, "".join(lines).encode())
