"""Sees each change of a GPU's memory for the price of one cheap read."""

import time

from gpumemd.sampling.device import Device
from gpumemd.sampling.readings import Level, remainder, total


class Watcher:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.level = Level(device.uuid, 0.0, None, None, None)
        self._settled_at: int | None = None

    def look(self) -> Level | None:
        """The new level if it changed. Processes are listed only when the used bytes have moved."""
        used = self.device.used()
        if used is not None and used == self._settled_at:
            return None
        return self.look_closely(used)

    def look_closely(self, used: int | None) -> Level | None:
        """List the processes, given the used bytes that were just read. Returns the level if it changed."""
        device, now = self.device, time.monotonic()
        processes = device.processes()
        attributed = None if processes is None else total(processes.values())
        unattributed = None
        if device.unified:
            used = attributed
        elif device.used() == used:
            unattributed = remainder(used, attributed)

        previous, self.level = self.level, Level(device.uuid, now, used, processes, unattributed)
        # An allocation can reach the total before the list. A rest that moved gets a second look.
        settled = unattributed == previous.unattributed and (
            unattributed is not None or used == previous.used
        )
        self._settled_at = used if settled else None
        return self.level if (used, processes) != (previous.used, previous.processes) else None
