import math
from dataclasses import dataclass

IDLE_AFTER_SECONDS = 15 * 60.0


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Durations are seconds. An allocator's or the driver's mark from before `since` is no peak of ours."""

    interval: float
    peak_window: float
    idle_after: float = IDLE_AFTER_SECONDS
    since: float = -math.inf
    simulated: bool = False

    def covers_life(self, started: float, now: float) -> bool:
        """Whether all that a process has done lies within the peak window."""
        return started >= max(now - self.peak_window, self.since)
