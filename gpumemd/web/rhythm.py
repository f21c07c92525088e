"""Foresees scrapes, so that a body is made just once for each, and before it is asked for."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Scraper = TypeVar("Scraper", bound=Hashable)

_MOST_SCRAPERS = 8
_EARLY_SAMPLES, _LATE_SAMPLES = 0.25, 2


class Rhythms(Generic[Scraper]):
    """Each scraper is expected again after as long as it stayed away the last time."""

    def __init__(self) -> None:
        self._visits: dict[Scraper, tuple[float, float | None]] = {}  # Its last one, and its next.

    def note(self, scraper: Scraper, now: float) -> None:
        earlier = self._visits.pop(scraper, None)
        self._visits[scraper] = now, now + (now - earlier[0]) if earlier else None
        if len(self._visits) > _MOST_SCRAPERS:
            del self._visits[next(iter(self._visits))]

    def expected(self, now: float, interval: float) -> list[Scraper]:
        """Those that may well come before the next sample, which is `interval` from now."""
        first, last = now - _LATE_SAMPLES * interval, now + (1 + _EARLY_SAMPLES) * interval
        return [scraper for scraper, (_, due) in self._visits.items() if due and first <= due <= last]
