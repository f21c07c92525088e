"""Sees each change of a GPU's memory for the price of one cheap read."""

import math
import time

from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.list_budget import ListBudget
from gpumemd.sampling.readings import Level, remainder, total

_EVERY_LIST_SECONDS = 5.0


class Watcher:
    """Without a budget, it lists the processes at every change."""

    def __init__(self, device: Device, budget: ListBudget | None = None) -> None:
        self.device = device
        self.level = Level(device.uuid, 0.0, None, None, None)
        self._budget = budget
        self.settled_used: int | None = None  # While the used bytes stay at this, a look needs no list.
        self._last_unattributed: int | None = None
        self._asked_every_list_at = -math.inf

    def look(self) -> Level | None:
        """The new level if it changed. Processes are listed only when the used bytes have moved."""
        used, last = self.device.used(), self.level
        if used is not None and used == self.settled_used:
            return None
        if not self._is_worth_a_list(used):
            self.settled_used = used  # The next sample makes the list, at the latest.
            # The processes' sizes are older than this total, so the difference would mean nothing.
            self.level = Level(last.uuid, time.monotonic(), used, last.processes, None)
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
        # If the total is as before, the last list did not explain it.
        return used == last.used or self._budget.allows(last.used, used, len(last.processes))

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
        self.settled_used = level.used if settled else None
        return level if (level.used, level.processes) != (previous.used, previous.processes) else None
