"""How many short allocations each exporter shows, with its default settings. Needs a GPU."""

import itertools
import math
import random
import re
import time
from multiprocessing.connection import Connection

from benchmarks import cuda_load, exporters
from benchmarks.exporters import Exporter
from gpumemd.units import MIB

MILLISECONDS = [5, 10, 25, 100, 1000]
WORKERS = 10  # Each makes one spike a round, so that one sample tells of ten.
_PEER_SERIES = re.compile(rb'^process_gpu_memory_MiB\{.*\bpid="(\d+)".*\} (\S+)$', re.MULTILINE)


def measure(count: int) -> None:
    with cuda_load.workers(WORKERS) as lines, exporters.ours() as ours, exporters.peer() as peer:
        resting = {each["pid"]: each["gpu_memory_bytes"] for each in ours.json("/v1/processes")}
        rounds = -(-count // WORKERS)
        # Each is larger than the last, so that no earlier peak can stand in for it.
        rising = itertools.count(256 * MIB, 2 * MIB)
        for milliseconds in MILLISECONDS:
            seen = {ours: 0, peer: 0}
            for _ in range(rounds):
                sizes = dict(zip(lines, rising, strict=False))
                for pid, line in lines.items():
                    line.send((random.random() * 0.5, sizes[pid], milliseconds / 1000))
                shown = {peer: _watch_peer(peer, list(lines.values()))}
                shown[ours] = {
                    each["pid"]: each["gpus"][0]["peak_bytes"] for each in ours.json("/v1/processes")
                }
                for exporter, highest in shown.items():
                    seen[exporter] += sum(highest.get(pid, 0) >= resting[pid] + sizes[pid] for pid in lines)
            results = ", ".join(f"{exporter.name} {hits}" for exporter, hits in seen.items())
            gap = ours.json("/v1/snapshot")["watcher_longest_gap_seconds"]
            print(
                f"{milliseconds:5} ms, of {rounds * WORKERS}: {results}; longest gap {gap:.3f} s", flush=True
            )


def _watch_peer(peer: Exporter, busy: list[Connection]) -> dict[int, float]:
    """The most that it shows until a sample after the last spike. It is scraped far oftener than is usual."""
    highest: dict[int, float] = {}
    end = math.inf
    while time.monotonic() < end:
        time.sleep(0.1)
        for pid, mebibytes in _PEER_SERIES.findall(peer.fetch("/metrics")[0]):
            highest[int(pid)] = max(highest.get(int(pid), 0), float(mebibytes) * MIB)
        if end == math.inf and all(line.poll() for line in busy):
            end = time.monotonic() + 1.05
    for line in busy:
        line.recv()
    return highest
