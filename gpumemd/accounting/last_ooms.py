"""When each workload last ran out of memory. Unlike a counter, that raises an alert after a restart too."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpumemd.model import LastOom

KEEP_SECONDS = 6 * 3600
MOST_KEPT = 1000


class LastOoms:
    def __init__(self) -> None:
        self._latest: dict[LastOom, LastOom] = {}

    def __iter__(self) -> Iterator[LastOom]:
        return iter(self._latest.values())

    def note(self, ooms: Iterable[LastOom]) -> None:
        for oom in ooms:
            key = replace(oom, time=0)
            self._latest[key] = max(oom, self._latest.get(key, oom), key=lambda each: each.time)

    def expire(self, now: float) -> None:
        ranked = sorted(self._latest.items(), key=lambda item: (item[1].outcome == "caught", -item[1].time))
        self._latest = {key: oom for key, oom in ranked[:MOST_KEPT] if oom.time > now - KEEP_SECONDS}
