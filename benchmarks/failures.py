"""What explaining costs a job that catches failed allocations in a loop, with a daemon listening.

Run it as `python -m benchmarks.failures`. It needs a GPU and PyTorch.
"""

import os
import time

import torch
from torch import nn

import gpumemd
from benchmarks import exporters

SECONDS = 3


def main() -> None:
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(8)))
    history = [torch.zeros(256, device="cuda") for _ in range(20_000)]

    def fail_for_a_while() -> list[float]:
        times, end = [], time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end:
            try:
                model(torch.zeros(1024, 4096, device="cuda")).sum().item()
                torch.empty(1 << 40, device="cuda")
            except torch.OutOfMemoryError:
                times.append(time.perf_counter() - start)
        return times

    with exporters.ours() as daemon:
        os.environ["GPUMEMD_SOCKET"] = daemon.socket
        model(torch.zeros(1024, 4096, device="cuda")).sum().item()
        alone = fail_for_a_while()
        with gpumemd.register():
            first, *later = fail_for_a_while()
    print(f"Beside {len(history)} tensors, the first failure holds the job for {first:.2f} s.")
    for name, times in (("Alone", alone), ("With the agent", later)):
        print(f"{name}: {len(times)} failures, {sum(times) / len(times) * 1e3:.2f} ms each.")


if __name__ == "__main__":
    main()
