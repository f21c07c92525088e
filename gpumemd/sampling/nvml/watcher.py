"""Sees each change of a GPU's memory for the price of one cheap read."""

import math
import time

from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.readings import Level, remainder, total
from gpumemd.units import MIB

# Both are below 256 MiB, so that a spike of that size still counts while other processes free some memory.
_LARGE_CHANGE = 208 * MIB
_SUSPECT_STEP = 112 * MIB
_ALERT_SECONDS = 0.1
_ENTRIES_PER_SECOND, _MOST_SAVED_ENTRIES = 30, 400
_EVERY_LIST_SECONDS = 5.0


class ListBudget:
    """Decides which changes are worth a list of the processes, whose cost grows with their number.

    A large change always is. Small ones are until they have used up an allowance of list entries.
    """

    def __init__(self) -> None:
        self._entries, self._counted_at = float(_MOST_SAVED_ENTRIES), time.monotonic()
        self._lowest_unlisted = math.inf
        self._climbing = False
        self._alert_until = 0.0

    def allows(self, before: int, used: int, entries: int) -> bool:
        now = time.monotonic()
        earned = (now - self._counted_at) * _ENTRIES_PER_SECOND
        self._entries, self._counted_at = min(self._entries + earned, _MOST_SAVED_ENTRIES), now
        # A large spike may be made of small allocations: add them up, and then follow it to its top.
        self._lowest_unlisted = min(self._lowest_unlisted, before)
        self._climbing = used - self._lowest_unlisted >= _LARGE_CHANGE or (self._climbing and used > before)
        if self._climbing:
            self._lowest_unlisted = used
        # The end of one spike can hide the start of another, so every change counts for a while.
        if abs(used - before) >= _LARGE_CHANGE:
            self._alert_until = now + _ALERT_SECONDS
        if self._climbing or used - before >= _SUSPECT_STEP or now < self._alert_until:
            return True
        if self._entries < entries:
            return False
        self._entries -= entries
        return True


class Watcher:
    """Without a budget, it lists the processes at every change."""

    def __init__(self, device: Device, budget: ListBudget | None = None) -> None:
        self.device = device
        self.level = Level(device.uuid, 0.0, None, None, None)
        self._budget = budget
        self._settled_used: int | None = None  # While the used bytes stay at this, no list is needed.
        self._last_unattributed: int | None = None
        self._asked_every_list_at = -math.inf

    def look(self) -> Level | None:
        """The new level if it changed. Processes are listed only when the used bytes have moved."""
        used, last = self.device.used(), self.level
        if used is not None and used == self._settled_used:
            return None
        if not self._is_worth_a_list(used):
            self._settled_used = None
            if used == last.used:
                return None
            # The processes' sizes are older than this total, so the difference would mean nothing.
            self.level = last._replace(time=time.monotonic(), used=used, unattributed=None)
            return self.level
        return self._adopt(self._list_until_explained(used))

    def look_closely(self, used: int | None) -> Level | None:
        """List the processes, given the used bytes that were just read. Returns the level if it changed."""
        if self._budget and time.monotonic() - self._asked_every_list_at < _EVERY_LIST_SECONDS:
            level = self._list(used, everywhere=False)
            if level.unattributed is not None and level.unattributed == self._last_unattributed:
                return self._adopt(level)
        return self._adopt(self._list(used, everywhere=True))

    def _is_worth_a_list(self, used: int | None) -> bool:
        last = self.level
        if self._budget is None or used is None or last.used is None or not last.processes:
            return True
        return self._budget.allows(last.used, used, len(last.processes))

    def _list_until_explained(self, used: int | None) -> Level:
        """The lists that had processes before mostly account for the whole change. If not, ask all."""
        level = self._list(used, everywhere=self._last_unattributed is None)
        if self._last_unattributed is not None and level.unattributed not in (None, self._last_unattributed):
            level = self._list(used, everywhere=True)
        return level

    def _list(self, used: int | None, everywhere: bool) -> Level:
        device, now = self.device, time.monotonic()
        if everywhere:
            self._asked_every_list_at = now
        processes = device.processes(everywhere)
        attributed = None if processes is None else total(processes.values())
        if device.unified:
            return Level(device.uuid, now, attributed, processes, None)
        # If the total moved during the list, the two are of different moments and cannot be subtracted.
        held_still = device.used() == used
        return Level(device.uuid, now, used, processes, remainder(used, attributed) if held_still else None)

    def _adopt(self, level: Level) -> Level | None:
        previous, self.level = self.level, level
        # The driver can update the total before the list, so list again when the unattributed bytes change.
        if level.unattributed is None:
            settled = level.used == previous.used
        else:
            settled = level.unattributed == self._last_unattributed
            self._last_unattributed = level.unattributed
        self._settled_used = level.used if settled else None
        return level if (level.used, level.processes) != (previous.used, previous.processes) else None
