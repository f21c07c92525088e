"""What the daemon and the agent cost a PyTorch job, from many interleaved runs. Needs a GPU."""

import os
import statistics
import time
from collections.abc import Callable

import gpumemd
from benchmarks import exporters
from benchmarks.exporters import Exporter

RUN_SECONDS = 1.0  # One full sample and one report.


def measure(pairs: int) -> None:
    import torch

    small = torch.zeros(1024, device="cuda")
    layer = torch.nn.TransformerEncoderLayer(1024, 16, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(32, 512, 1024, device="cuda", dtype=torch.bfloat16)

    def launch() -> None:
        for _ in range(200):
            small.add_(1)
        torch.cuda.synchronize()

    def train() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()

    with exporters.ours() as daemon:
        os.environ["GPUMEMD_SOCKET"] = daemon.socket
        for name, step in (("launch-bound loop", launch), ("training step", train)):
            _seconds_per_step(step)
            changes = []
            for pair in range(pairs):
                order = (True, False) if pair % 2 else (False, True)  # So that drift cancels out.
                times = {watched: _run(step, daemon, watched) for watched in order}
                changes.append(times[True] / times[False] - 1)
            low, median, high = statistics.quantiles(changes, n=4)
            error = 2 * statistics.stdev(changes) / pairs**0.5
            print(
                f"{name}: mean {statistics.mean(changes):+.2%} (two standard errors {error:.2%}), "
                f"median {median:+.2%}, quartiles {low:+.2%} to {high:+.2%}, of {pairs} pairs",
                flush=True,
            )


def _run(step: Callable[[], None], daemon: Exporter, watched: bool) -> float:
    if watched:
        with gpumemd.register("benchmark"):
            return _seconds_per_step(step)
    processes = daemon.processes()
    for process in processes:
        process.suspend()
    try:
        return _seconds_per_step(step)
    finally:
        for process in reversed(processes):
            process.resume()


def _seconds_per_step(step: Callable[[], None]) -> float:
    started, steps = time.perf_counter(), 0
    while (taken := time.perf_counter() - started) < RUN_SECONDS:
        step()
        steps += 1
    return taken / steps
