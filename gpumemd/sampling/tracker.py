"""The child behind `MemoryMonitor` and `gpumemd run`.

It keeps the peaks itself, so it misses nothing while its parent holds the GIL and reads no messages.
"""

import contextlib
import time

from gpumemd.sampling.children.process import Channel, work_for_parent
from gpumemd.sampling.gpus import Gpus
from gpumemd.sampling.host.tree import Member, Tree
from gpumemd.sampling.nvml.watcher import Watcher
from gpumemd.sampling.peaks import GpuPeak, Peaks, ProcessPeak, Watch
from gpumemd.sampling.readings import Level, highest, total

_REFRESH_SECONDS = 0.1
_SHORTEST_HOST_SECONDS = 0.004  # Host memory is touched page by page, and so moves little in less.


class Tracker:
    def __init__(self, gpus: Gpus, watch: Watch) -> None:
        self._gpus, self._watch, self._tree = gpus, watch, Tree(watch)
        self._held: dict[str, dict[Member, int | None]] = {}
        self._by_gpu = {
            device.uuid: GpuPeak(device.index, device.uuid, None, None)
            for device in (watcher.device for watcher in gpus.watchers)
        }
        self._peak: int | None = None
        self._sizes_unknown = not gpus.pids_match

    def serve(self, channel: Channel) -> None:
        """Answer each message with the peaks so far. It says whether it is the last."""
        next_tick = next_refresh = next_host = time.monotonic()
        asked = is_first_or_last = True  # The order to start was the first.
        while True:
            now = time.monotonic()
            if asked or now >= next_refresh:
                self._tree.refresh()
                next_refresh = now + _REFRESH_SECONDS
            if asked or now >= next_host:
                self._tree.measure_host(wait=asked and is_first_or_last)
                next_host = now + _SHORTEST_HOST_SECONDS
            if changes := self._gpus.each(Watcher.look):
                self._count(changes)
            if asked:
                channel.send(self._peaks())
            else:
                next_tick = max(next_tick, now - self._watch.interval / 2)
            if next_tick <= now:
                next_tick += self._watch.interval
            if asked := channel.wait(next_tick - time.monotonic()):
                is_first_or_last = channel.receive()

    def _count(self, changes: list[Level]) -> None:
        for level in changes:
            sizes = level.processes or {}
            self._tree.meet(sizes)
            members = self._tree.members if self._gpus.pids_match else {}
            self._held[level.uuid] = held = {
                members[pid]: size for pid, size in sizes.items() if pid in members
            }
            ours = total(held.values()) if level.processes is not None and self._gpus.pids_match else None
            self._sizes_unknown |= None in held.values()
            peak = self._by_gpu[level.uuid]
            self._by_gpu[level.uuid] = peak._replace(
                peak_bytes=highest(peak.peak_bytes, ours),
                device_peak_bytes=highest(peak.device_peak_bytes, level.used),
            )
        by_member: dict[Member, int] = {}
        for held in self._held.values():
            for member, size in held.items():
                if size is not None:
                    by_member[member] = by_member.get(member, 0) + size
        for member, size in by_member.items():
            member.peak_gpu = highest(member.peak_gpu, size)
        if any(peak.peak_bytes is not None for peak in self._by_gpu.values()):
            self._peak = highest(self._peak, sum(by_member.values()))

    def _peaks(self) -> Peaks:
        members = (*self._tree.ended, *self._tree.members.values())
        gpus = tuple(self._by_gpu.values())
        note = self._gpus.note
        if self._sizes_unknown or self._peak is None:
            gpus = tuple(gpu._replace(peak_bytes=None) for gpu in gpus)
            note = note or "the driver does not know the processes' sizes"
        return Peaks(
            # A GPU that failed may be the one that was used, so nothing seen is not "nothing used".
            None if self._sizes_unknown or (note and not self._peak) else self._peak,
            self._tree.peak_host,
            gpus,
            tuple(ProcessPeak(each.pid, each.name, each.peak_gpu, each.peak_host) for each in members),
            note,
        )


def main(channel: Channel) -> None:
    with contextlib.closing(Gpus()) as gpus:
        Tracker(gpus, channel.receive()).serve(channel)


if __name__ == "__main__":
    work_for_parent(main)
