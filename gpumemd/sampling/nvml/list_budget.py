"""Decides which changes of a GPU's total are worth a list of its processes, whose cost grows with them."""

import math
import time

from gpumemd.ratelimit import RateLimit
from gpumemd.units import MIB

# Both are below 256 MiB, so that a spike of that size still counts while other processes free some memory.
_LARGE_CHANGE = 208 * MIB
_SUSPECT_STEP = 112 * MIB
_ALERT_SECONDS = 0.1
_ENTRIES_PER_SECOND, _MOST_SAVED_ENTRIES = 60, 400


class ListBudget:
    """Each list uses up an allowance of entries. When none is left, only large changes get one."""

    def __init__(self) -> None:
        self._allowance = RateLimit(_ENTRIES_PER_SECOND, _MOST_SAVED_ENTRIES)
        self._lowest_unlisted = math.inf
        self._climbing = False
        self._alert_until = 0.0

    def allows(self, before: int, used: int, entries: int) -> bool:
        now = time.monotonic()
        # A large spike may be made of small allocations: add them up, and then follow it to its top.
        self._lowest_unlisted = min(self._lowest_unlisted, before)
        self._climbing = used - self._lowest_unlisted >= _LARGE_CHANGE or (self._climbing and used > before)
        if self._climbing:
            self._lowest_unlisted = used
        # The end of one spike can hide the start of another, so every change counts for a while.
        if abs(used - before) >= _LARGE_CHANGE:
            self._alert_until = now + _ALERT_SECONDS
        is_large = self._climbing or used - before >= _SUSPECT_STEP or now < self._alert_until
        return self._allowance.allow(now, cost=entries, may_overdraw=is_large)
