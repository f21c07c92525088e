"""The child behind `process_usage`. It answers each PID with that process's usage, and sleeps in between."""

import contextlib
import time

from gpumemd.sampling.children.process import Channel, work_for_parent
from gpumemd.sampling.gpus import Gpus
from gpumemd.sampling.nvml.watcher import Watcher
from gpumemd.sampling.peaks import GpuUsage, ProcessUsage
from gpumemd.sampling.readings import total

_UTILIZATION_SECONDS = 0.2  # The driver samples it no more often, and a read takes over a millisecond.
_RELIST_SECONDS = 0.2


class Prober:
    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        self._utilization: dict[Watcher, tuple[float, frozenset[int], dict[int, float]]] = {}

    def usage(self, pid: int) -> ProcessUsage:
        found = self._gpus.each(lambda watcher: self._on_gpu(watcher, pid)) if self._gpus.pids_match else []
        gpus = tuple(found)
        note = self._gpus.note
        if any(watcher.level.processes is None for watcher in self._gpus.watchers):
            note = note or "the driver does not list this GPU's processes"
        if not gpus:
            return ProcessUsage(pid, note=note) if note else ProcessUsage(pid, 0, 0.0)
        ratios = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
        mean = sum(ratios) / len(ratios) if len(ratios) == len(gpus) else None
        return ProcessUsage(pid, total(gpu.memory_bytes for gpu in gpus), mean, gpus, note)

    def _on_gpu(self, watcher: Watcher, pid: int) -> GpuUsage | None:
        device, now = watcher.device, time.monotonic()
        # Between distant calls, one process can grow by just what another gives up.
        if now - watcher.level.time > _RELIST_SECONDS:
            watcher.look_closely(device.used())
        else:
            watcher.look()
        sizes = watcher.level.processes or {}
        if pid not in sizes:
            return None
        read_at, pids, ratios = self._utilization.get(watcher, (0.0, frozenset(), {}))
        if now - read_at > _UTILIZATION_SECONDS or pid not in pids:
            ratios = device.utilization(sizes, seconds=1)
            self._utilization[watcher] = now, frozenset(sizes), ratios
        return GpuUsage(device.index, device.uuid, sizes[pid], ratios.get(pid))


def main(channel: Channel) -> None:
    with contextlib.closing(Gpus()) as gpus:
        prober = Prober(gpus)
        while True:
            channel.send(prober.usage(channel.receive()))


if __name__ == "__main__":
    work_for_parent(main)
