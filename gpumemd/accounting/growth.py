"""Tells steady growth from a sawtooth, a single jump and the loading of a model."""

import itertools
from typing import NamedTuple

from gpumemd.accounting.series import Outline
from gpumemd.units import MIB

_PARTS = 5  # A span is cut into this many, and the floor must rise about evenly from each to the next.
_FEWEST_STEPS = 10
_EVEN_RISE = (0.25, 2.5)  # Times the mean rise.
_LEAST_RISE = 8 * MIB
_FEWEST_SIGNS_OF_WORK = 3
_LONGEST_LOADING_SECONDS = 600


class Trend(NamedTuple):
    """The floor rose from `start_bytes` to `floor_bytes` in the last `seconds`."""

    bytes_per_second: float
    start_bytes: int
    floor_bytes: int
    seconds: float

    @property
    def rise(self) -> int:
        return self.floor_bytes - self.start_bytes


class Growth:
    """Follows the floor of a figure that rises and falls with each step of a job."""

    def __init__(self) -> None:
        self._outline = Outline(step_seconds=0.5, most_steps=120)
        self._signs_of_work = 0
        self._known: tuple[tuple[int, float], Trend | None] | None = None

    def add(self, time: float, value: int, is_working: bool = False) -> None:
        """A fall shows work too. A model that is loading runs no kernels, and only adds."""
        self._signs_of_work += is_working or value < self._outline.last
        self._outline.add(time, value)

    @property
    def is_known(self) -> bool:
        return len(self._outline.lows) > _FEWEST_STEPS

    def trend(self) -> Trend | None:
        """The longest steady rise that lasts until now."""
        outline = self._outline
        version = len(outline.lows), outline.step_seconds
        if not self._known or self._known[0] != version:
            self._known = version, self._find_trend(outline.lows[:-1])  # The last step is not over.
        return self._known[1]

    def _find_trend(self, lows: list[int]) -> Trend | None:
        if len(lows) < _FEWEST_STEPS or lows[-1] == lows[-_FEWEST_STEPS] == lows[len(lows) // 2] == lows[0]:
            return None
        for width in range(len(lows) // _PARTS, _FEWEST_STEPS // _PARTS - 1, -1):
            if trend := self._steady_rise(lows, width):
                return None if self._is_loading(trend) else trend
        return None

    def _steady_rise(self, lows: list[int], width: int) -> Trend | None:
        first = len(lows) - _PARTS * width
        floors = [min(lows[i : i + width]) for i in range(first, len(lows), width)]
        rises = sorted(later - earlier for earlier, later in itertools.pairwise(floors))
        mean = sum(rises[1:-1]) / len(rises[1:-1])  # Without the extremes, such as the end of loading.
        least, most = (mean * share for share in _EVEN_RISE)
        if sum(rises) < _LEAST_RISE or rises[0] < least or rises[-1] > most:
            return None
        # One tooth of a slow sawtooth rises steadily too, but only to where the figure has been before.
        if any(min(lows[i : i + width]) > floors[-1] - mean for i in range(first - width + 1)):
            return None
        seconds = width * self._outline.step_seconds
        return Trend(mean / seconds, floors[0], floors[-1] + round(mean), _PARTS * seconds)

    def _is_loading(self, trend: Trend) -> bool:
        life = len(self._outline.lows) * self._outline.step_seconds
        is_most_of_it = trend.rise > 2 * trend.start_bytes or trend.seconds < life / 2
        return (
            self._signs_of_work < _FEWEST_SIGNS_OF_WORK
            and is_most_of_it
            and trend.seconds < _LONGEST_LOADING_SECONDS
        )
