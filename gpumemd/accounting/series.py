"""A figure over time. One that stands still costs nothing to keep up."""

from array import array

HISTORY_SECONDS = 15 * 60
_KEPT_SECONDS = HISTORY_SECONDS + 1
_UNKNOWN = -1


class WindowPeak:
    """The maximum over a trailing window. A value counts for as long as it holds. Times are monotonic."""

    __slots__ = ("_candidates", "_window", "value")

    def __init__(self, window: float) -> None:
        self.value: int | None = None
        self._window = window
        self._candidates: list[tuple[int, float]] = []  # (value, when it ended), oldest and highest first.

    def set(self, time: float, value: int | None) -> None:
        if self.value is not None and (value is None or value < self.value):
            self._remember(time, self.value)
        self.value = value

    def touch(self, time: float, value: int) -> None:
        """It reached this value, unseen, shortly before `time`."""
        self._remember(time, value)

    def _remember(self, time: float, value: int) -> None:
        candidates = self._candidates
        while candidates and candidates[-1][0] <= value:
            time = max(time, candidates.pop()[1])
        candidates.append((value, time))
        self._expire(time)

    def _expire(self, now: float) -> None:
        candidates = self._candidates
        while candidates and candidates[0][1] < now - self._window:
            del candidates[0]

    def peak(self, now: float) -> int | None:
        self._expire(now)
        if not self._candidates:
            return self.value
        return max(self._candidates[0][0], self.value or 0)


class Trace(WindowPeak):
    """Also keeps each second's maximum, for the `HISTORY_SECONDS` up to its last change."""

    __slots__ = ("_highs", "_last_second")

    def __init__(self, window: float) -> None:
        super().__init__(window)
        self._highs, self._last_second = array("q"), 0

    def set(self, time: float, value: int | None) -> None:
        if value != self.value:
            self._record(time, _UNKNOWN if value is None else value)
            super().set(time, value)

    def touch(self, time: float, value: int) -> None:
        self._record(time, value)
        super().touch(time, value)

    def _record(self, time: float, reached: int) -> None:
        highs, second = self._highs, int(time)
        if not highs or second > self._last_second:
            passed = min(second - self._last_second, _KEPT_SECONDS) if highs else 1
            highs += array("q", [_UNKNOWN if self.value is None else self.value]) * passed
            del highs[:-_KEPT_SECONDS]
            self._last_second = second
        highs[-1] = max(highs[-1], reached)

    @property
    def _first_second(self) -> int:
        return self._last_second + 1 - len(self._highs)

    def maxima(self, first: int, last: int) -> list[int | None]:
        """The maximum of each second from `first` to `last`, or None where it was not known."""
        start, count = self._first_second, last + 1 - first
        points: list[int | None] = [None] * min(start - first, count)
        points += self._highs[max(first - start, 0) : max(last + 1 - start, 0)]
        if _UNKNOWN in points:
            points = [None if point == _UNKNOWN else point for point in points]
        return points + [self.value] * (count - len(points))

    def known_maxima(self, first: int, last: int) -> tuple[int, list[int | None]]:
        """Without the unknown seconds at either end. Returns the first second that is left, too."""
        first = max(first, self._first_second)
        points = self.maxima(first, last if self.value is not None else min(last, self._last_second))
        while points and points[-1] is None:
            points.pop()
        skip = next((i for i, point in enumerate(points) if point is not None), 0)
        return first + skip, points[skip:] if skip else points


class Outline:
    """A figure's whole life in a bounded number of equal steps, each with its lowest and highest value.

    When the steps run out, each two become one. A step with no reading has the value that held then.
    """

    def __init__(self, step_seconds: float, most_steps: int) -> None:
        self.step_seconds, self._most_steps = step_seconds, most_steps
        self.start: float | None = None
        self.lows: list[int] = []
        self.highs: list[int] = []
        self.last = 0

    def add(self, time: float, value: int) -> None:
        if self.start is None:
            self.start = time
        while (step := int((time - self.start) / self.step_seconds)) >= self._most_steps:
            pairs = range(0, len(self.lows), 2)
            self.lows = [min(self.lows[i : i + 2]) for i in pairs]
            self.highs = [max(self.highs[i : i + 2]) for i in pairs]
            self.step_seconds *= 2
        if step >= len(self.lows):
            held = [self.last] * (step - len(self.lows))
            self.lows += [*held, value]
            self.highs += [*held, value]
        else:
            self.lows[-1], self.highs[-1] = min(self.lows[-1], value), max(self.highs[-1], value)
        self.last = value
