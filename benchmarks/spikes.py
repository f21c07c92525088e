"""How many short allocations each exporter shows, with its default settings. Needs a GPU."""

import random
import re
import time
from multiprocessing.connection import Connection

from benchmarks import cuda_load, exporters
from benchmarks.exporters import Exporter
from gpumemd.units import MIB

MILLISECONDS = [5, 10, 25, 100, 1000]
WORKERS = 10  # Each makes one spike a round, so that one sample tells of ten.
_STEP = 4 * MIB
_PEER_SERIES = re.compile(rb'^process_gpu_memory_MiB\{.*\bpid="(\d+)".*\} (\S+)$', re.MULTILINE)


def measure(count: int) -> None:
    with cuda_load.workers(WORKERS) as lines, exporters.ours() as ours, exporters.peer() as peer:
        resting = {each["pid"]: each["gpu_memory_bytes"] for each in ours.json("/v1/processes")}
        rounds, size = -(-count // WORKERS), 0
        for milliseconds in MILLISECONDS:
            seen = {ours: 0, peer: 0}
            for _ in range(rounds):
                size += _STEP  # Each is larger than the last, so that no earlier peak can stand in for it.
                shown = {peer: _play_round(lines, size, milliseconds / 1000, peer)}
                shown[ours] = {
                    each["pid"]: each["gpus"][0]["peak_bytes"] for each in ours.json("/v1/processes")
                }
                for exporter, highest in shown.items():
                    seen[exporter] += sum(highest.get(pid, 0) >= resting[pid] + size for pid in lines)
            results = ", ".join(f"{exporter.name} {hits}" for exporter, hits in seen.items())
            print(f"{milliseconds:5} ms, of {rounds * WORKERS}: {results}", flush=True)
        print(f"longest gap of the watcher: {ours.json('/v1/snapshot')['watcher_longest_gap_seconds']:.3f} s")


def _play_round(lines: dict[int, Connection], size: int, seconds: float, peer: Exporter) -> dict[int, float]:
    """Returns the most that the peer showed. It is scraped after each of its samples, as few would do."""
    for line in lines.values():
        line.send((random.random() * 0.5, size, seconds))
    highest: dict[int, float] = {}
    end = time.monotonic() + 0.5 + seconds + 1.1
    while time.monotonic() < end:
        time.sleep(min(0.4, max(end - time.monotonic(), 0)))
        for pid, mebibytes in _PEER_SERIES.findall(peer.fetch("/metrics")[0]):
            highest[int(pid)] = max(highest.get(int(pid), 0), float(mebibytes) * MIB)
    for line in lines.values():
        line.recv()
    return highest
