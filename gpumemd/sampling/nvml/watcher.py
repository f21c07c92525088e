"""Sees each change of a GPU's memory for the price of one cheap read."""

import time

from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.readings import Level, remainder, total


class Watcher:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.level = Level(device.uuid, 0.0, None, None, None)
        self._settled_at: int | None = None
        self._usual_rest: int | None = None

    def look(self) -> Level | None:
        """The new level if it changed. Processes are listed only when the used bytes have moved."""
        used = self.device.used()
        if used is not None and used == self._settled_at:
            return None
        # Mostly the lists that had processes before account for the whole change.
        level = self._list(used, everywhere=self._usual_rest is None)
        if self._usual_rest is not None and level.unattributed not in (None, self._usual_rest):
            level = self._list(used, everywhere=True)
        return self._adopt(level)

    def look_closely(self, used: int | None) -> Level | None:
        """Ask every list, given the used bytes that were just read. Returns the level if it changed."""
        return self._adopt(self._list(used, everywhere=True))

    def _list(self, used: int | None, everywhere: bool) -> Level:
        device, now = self.device, time.monotonic()
        processes = device.processes(everywhere)
        attributed = None if processes is None else total(processes.values())
        if device.unified:
            return Level(device.uuid, now, attributed, processes, None)
        held_still = device.used() == used
        return Level(device.uuid, now, used, processes, remainder(used, attributed) if held_still else None)

    def _adopt(self, level: Level) -> Level | None:
        previous, self.level = self.level, level
        # An allocation can reach the total before the list, so a rest that moved gets a second look.
        if level.unattributed is None:
            settled = level.used == previous.used
        else:
            settled, self._usual_rest = level.unattributed == self._usual_rest, level.unattributed
        self._settled_at = level.used if settled else None
        return level if (level.used, level.processes) != (previous.used, previous.processes) else None
