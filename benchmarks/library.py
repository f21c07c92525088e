"""The cost of the import, of `gpumemd run`, of `MemoryMonitor` and of `process_usage`."""

import random
import statistics
import sys
import time
import timeit

import psutil

import gpumemd
from benchmarks import cuda_load
from benchmarks.exporters import cpu_seconds, median_seconds
from gpumemd.units import MIB


def measure() -> None:
    context = cuda_load.Context() if cuda_load.cuda_is_present() else None
    python = [sys.executable, "-c"]
    bare = median_seconds([*python, "pass"], 11)
    for name, command in (
        ("import gpumemd", [*python, "import gpumemd"]),
        ("gpumemd.register() and exit", [*python, "import gpumemd; gpumemd.register()"]),
        ("gpumemd run", [sys.executable, "-m", "gpumemd", "run", "--", *python, "pass"]),
    ):
        print(f"{name} adds {(median_seconds(command, 11) - bare) * 1e3:.0f} ms")

    for interval in (0.005, 0.001):
        _measure_monitor(interval, context)
    gpumemd.process_usage()
    calls = timeit.repeat(gpumemd.process_usage, number=1, repeat=3000)
    median, mean = statistics.median(calls), statistics.mean(calls)
    print(f"process_usage: median {median * 1e6:.0f} us, mean {mean * 1e6:.0f} us")


def _measure_monitor(interval: float, context: cuda_load.Context | None) -> None:
    started = time.perf_counter()
    with gpumemd.MemoryMonitor(interval=interval) as monitor:
        start_seconds = time.perf_counter() - started
        (sampler,) = (child for child in psutil.Process().children() if child.name() == "gpumemd-sampler")
        before = cpu_seconds(sampler.pid)
        time.sleep(3)
        share = (cpu_seconds(sampler.pid) - before) / 3
        line = f"MemoryMonitor at {interval * 1e3:g} ms: starts in {start_seconds * 1e3:.0f} ms"
        line += f", {share:.1%} of a core"
        if context:
            resting, seen = monitor.peak_gpu_bytes, 0
            for size in range(2 * MIB, 402 * MIB, 2 * MIB):
                time.sleep(random.uniform(2, 4) * interval)
                context.spike(size, 2 * interval)
                seen += monitor.peak_gpu_bytes >= resting + size
            line += f", saw {seen} of 200 spikes of {2 * interval * 1e3:g} ms"
    print(line)
