import math
import time


class RateLimit:
    """A token bucket."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._per_second, self._burst = per_second, burst
        self._tokens = float(burst)
        self._filled_at = -math.inf

    def allow(self, now: float | None = None, cost: int = 1, may_overdraw: bool = False) -> bool:
        """An overdraft is of one second's tokens at most."""
        now = time.monotonic() if now is None else now
        self._tokens = min(self._burst, self._tokens + max(now - self._filled_at, 0) * self._per_second)
        self._filled_at = now
        if self._tokens < cost and not may_overdraw:
            return False
        self._tokens = max(self._tokens - cost, -self._per_second)
        return True
