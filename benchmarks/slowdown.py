"""What the daemon and the agent cost a PyTorch job. Needs a GPU.

A machine's speed drifts by several percent within seconds, so the runs are short and many. During the
unwatched ones the daemon and the agent are held still. They catch up in the watched ones, which so bear up to
twice their due: the result is an upper bound.
"""

import contextlib
import os
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator

import psutil

import gpumemd
from benchmarks import exporters

RUN_SECONDS = 0.05


def measure(seconds: int) -> None:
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
        with gpumemd.register("benchmark") as client:
            agent_may_run = threading.Event()
            agent_may_run.set()
            client.add_pool("gate", lambda: (agent_may_run.wait(), 0))
            processes = daemon.processes()
            for name, step in (("launch-bound loop", launch), ("training step", train)):
                _compare(name, step, lambda: _held_still(processes, agent_may_run), seconds)


@contextlib.contextmanager
def _held_still(processes: list[psutil.Process], agent_may_run: threading.Event) -> Iterator[None]:
    agent_may_run.clear()
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()
        agent_may_run.set()


def _compare(
    name: str,
    step: Callable[[], None],
    unwatched: Callable[[], contextlib.AbstractContextManager],
    seconds: int,
) -> None:
    for _ in range(10):
        _seconds_per_step(step)
    changes, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        times = {}
        for watched in random.sample([True, False], 2):
            with contextlib.nullcontext() if watched else unwatched():
                times[watched] = _seconds_per_step(step)
        changes.append((times[True] - times[False]) / statistics.mean(times.values()))
    low, median, high = statistics.quantiles(changes, n=4)
    error = 2 * statistics.stdev(changes) / len(changes) ** 0.5
    print(
        f"{name}: mean {statistics.mean(changes):+.2%} (two standard errors {error:.2%}), "
        f"median {median:+.2%}, quartiles {low:+.2%} to {high:+.2%}, of {len(changes)} pairs",
        flush=True,
    )


def _seconds_per_step(step: Callable[[], None]) -> float:
    started, steps = time.perf_counter(), 0
    while (taken := time.perf_counter() - started) < RUN_SECONDS:
        step()
        steps += 1
    return taken / steps
