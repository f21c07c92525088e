"""One connection to a listener. No call blocks, and no failure or peak is lost while the other end stalls."""

import json
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from gpumemd.agent.isolation import WarySocket
from gpumemd.injection import RUN_VARIABLE
from gpumemd.protocol import MOST_OOMS, MOST_REPORT_BYTES

Json = dict[str, Any]
_EVENTS = ("ooms", "trimmed", "explained", "lines", "ending")
_STALLED_SECONDS = 0.5


class Link:
    def __init__(self, paths: Callable[[], Iterable[str]]) -> None:
        self._paths = paths
        self._connection: WarySocket | None = None
        self._last_state: Json | None = None
        self._queue: list[Json] = []
        self._unsent = self._unread = b""  # `_unsent` is the rest of the first report in the queue.
        self._blocked_since: float | None = None

    @property
    def is_sending(self) -> bool:
        """Whether a report waits for room in the socket, and the other end has not stalled."""
        since = self._blocked_since
        return since is not None and time.monotonic() - since < _STALLED_SECONDS and self._is_urgent()

    def _is_urgent(self) -> bool:
        return bool(self._unsent) or any(event in report for report in self._queue for event in _EVENTS)

    def send(self, report: Json) -> None:
        """Send the report if it has an event or a changed state. Connects or reconnects as needed."""
        state = {key: value for key, value in report.items() if key not in (*_EVENTS, "at")}
        if state != self._last_state or any(event in report for event in _EVENTS):
            self._last_state = state
            self._enqueue(report)
        self.flush()

    def _enqueue(self, report: Json) -> None:
        """Reports that have not begun to leave are combined, so the queue stays short."""
        first_waiting = bool(self._unsent)
        if self._queue[first_waiting:] and not any(event in self._queue[-1] for event in _EVENTS):
            report = _with_peaks_of(self._queue.pop(), report)
        if self._queue[first_waiting:] and _has_caught_only(self._queue[-1]) and _has_caught_only(report):
            ooms = merge_ooms(self._queue[-1]["ooms"] + report["ooms"])
            if len(ooms) <= MOST_OOMS:
                self._queue[-1] = self._queue[-1] | {"ooms": ooms}
                report = {key: value for key, value in report.items() if key != "ooms"}
        self._queue.append(report)

    def flush(self) -> None:
        for _ in range(2):  # A daemon that was restarted may be noticed only by a failing write.
            try:
                if self._queue:
                    self._write(self._connection or self._connect())
                return
            except BlockingIOError:
                self._blocked_since = self._blocked_since or time.monotonic()
                return
            except OSError:
                self.close()
        self._queue.clear()  # Nobody listens.

    def _connect(self) -> WarySocket:
        for path in self._paths():
            try:
                self._connection = WarySocket(path, MOST_REPORT_BYTES)
            except BlockingIOError:  # It listens, but has stalled.
                raise
            except OSError:
                continue
            return self._connection
        raise ConnectionRefusedError

    def _write(self, connection: WarySocket) -> None:
        while self._queue:
            if not self._unsent:
                if connection.unread_bytes() > connection.buffer_bytes * self._share_of_buffer():
                    raise BlockingIOError
                self._unsent = encode(self._queue[0])
            self._unsent = self._unsent[connection.send(self._unsent) :]
            self._blocked_since = None
            if not self._unsent:
                del self._queue[0]

    def _share_of_buffer(self) -> float:
        """States leave room for failures, and those for the last report: after that nobody can retry."""
        if any("ending" in report for report in self._queue):
            return 1
        return 0.5 if self._is_urgent() else 0.1

    def receive(self) -> list[Json]:
        try:
            data = self._connection.receive(MOST_REPORT_BYTES) if self._connection else b""
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data or len(self._unread) > MOST_REPORT_BYTES:
            self.close()
            return []
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def resend(self) -> None:
        self._last_state = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._last_state = None
        self._unsent = self._unread = b""


def encode(report: Json) -> bytes:
    """Failures matter more than their explanations, which go if the report would be too large."""
    line = _as_line(report)
    if len(line) <= MOST_REPORT_BYTES or "ooms" not in report:
        return line
    ooms = [{key: value for key, value in oom.items() if key != "explanation"} for oom in report["ooms"]]
    return _as_line(report | {"ooms": ooms})


def _as_line(report: Json) -> bytes:
    # As UTF-8: escaped, a character takes up to 12 bytes, and the longest names would not fit in a report.
    return json.dumps(report, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


def merge_ooms(ooms: Iterable[Json]) -> list[Json]:
    """One entry for each GPU and source of caught failures: the first, with a count."""
    merged: dict[object, Json] = {}
    for oom in ooms:
        source = oom.get("gpu"), oom.get("framework"), oom.get("outside_pool")
        merged.setdefault(source, oom | {"count": 0})["count"] += oom.get("count", 1)
    return list(merged.values())


def _has_caught_only(report: Json) -> bool:
    return [event for event in _EVENTS if event in report] == ["ooms"] and "fatal" not in report["ooms"][0]


def _with_peaks_of(skipped: Json, report: Json) -> Json:
    earlier = {(pool["name"], pool.get("gpu")): pool for pool in skipped["pools"]}
    pools = [dict(pool) for pool in report["pools"]]
    for pool in pools:
        old = earlier.get((pool["name"], pool.get("gpu")), {})
        for now, peak in (("used_bytes", "used_peak_bytes"), ("reserved_bytes", "reserved_peak_bytes")):
            if (highest := max(old.get(now, 0), old.get(peak, 0))) > max(pool[now], pool.get(peak, 0)):
                pool[peak] = highest
    return report | {"pools": pools}


def links_to_runs() -> list[Link]:
    return [Link(partial(list, ["\0" + name])) for name in os.environ.get(RUN_VARIABLE, "").split()]
