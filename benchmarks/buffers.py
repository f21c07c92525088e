"""Compare BufferManager with bare cuda-core and with PyTorch. It needs a GPU, the cuda extra and torch.

Each figure is the median of rounds that alternate between the two sides. A missed target exits with 1.
"""

import math
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from cuda.core import Device

from gpumemd.cuda import BufferManager
from gpumemd.units import GIB, MIB

ROUNDS = 21
COPIES_PER_ROUND = 5


@dataclass(frozen=True)
class Row:
    case: str
    ours: str
    baseline: str
    ratio: float
    target: str
    met: bool


def race(ours: Callable[[], object], baseline: Callable[[], object], calls: int) -> tuple[float, float]:
    """Return the seconds per call of each side."""
    ours()
    baseline()
    rounds = [
        (timeit.timeit(ours, number=calls), timeit.timeit(baseline, number=calls)) for _ in range(ROUNDS)
    ]
    our_times, baseline_times = zip(*rounds, strict=True)
    return statistics.median(our_times) / calls, statistics.median(baseline_times) / calls


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} us"


def allocation(manager: BufferManager) -> Iterator[Row]:
    resource, stream = manager.pool.resource, manager.stream
    shape = (512, 512)
    # cuda-core takes only bytes, so its user has to work them out from a shape and a dtype too.
    cases = {
        "by count": (lambda: manager.gpu(MIB).close(), lambda: resource.allocate(MIB, stream=stream).close()),
        "by shape": (
            lambda: manager.gpu(shape, np.float32).close(),
            lambda: resource.allocate(
                math.prod(shape) * np.dtype(np.float32).itemsize, stream=stream
            ).close(),
        ),
    }
    for name, sides in cases.items():
        ours, bare = race(*sides, 5000)
        case = f"Allocate and free 1 MiB of `gpu` {name}, against bare cuda-core"
        yield Row(
            case, microseconds(ours), microseconds(bare), ours / bare, "at most 1.5x", ours <= 1.5 * bare
        )


def pinned_pool(manager: BufferManager) -> Iterator[Row]:
    pooled, plain = race(lambda: manager.pinned_pool(MIB).close(), lambda: manager.pinned(MIB).close(), 50)
    case = "Allocate and free 1 MiB of `pinned_pool`, against `pinned`"
    yield Row(
        case, microseconds(pooled), microseconds(plain), plain / pooled, "10x faster", plain >= 10 * pooled
    )


def bandwidth(manager: BufferManager, source_kind: str, destination_kind: str) -> Row:
    def tensor(kind: str) -> torch.Tensor:
        on_gpu = kind == "gpu"
        return torch.zeros(GIB, dtype=torch.uint8, device="cuda" if on_gpu else "cpu", pin_memory=not on_gpu)

    source, destination = manager.allocate(source_kind, GIB), manager.allocate(destination_kind, GIB)
    source_tensor, destination_tensor = tensor(source_kind), tensor(destination_kind)
    manager.zero(source)

    def copy_buffers() -> None:
        for _ in range(COPIES_PER_ROUND):
            manager.copy(source, destination)
        manager.synchronize()

    def copy_tensors() -> None:
        for _ in range(COPIES_PER_ROUND):
            destination_tensor.copy_(source_tensor, non_blocking=True)
        torch.cuda.synchronize()

    ours, theirs = (COPIES_PER_ROUND / seconds for seconds in race(copy_buffers, copy_tensors, 1))
    case = f"Copy 1 GiB from `{source_kind}` to `{destination_kind}`, against PyTorch"
    return Row(
        case,
        f"{ours:.1f} GiB/s",
        f"{theirs:.1f} GiB/s",
        ours / theirs,
        "at least 0.95x",
        ours >= 0.95 * theirs,
    )


def main() -> int:
    with BufferManager(trim_pool=True) as manager:
        routes = [("pinned", "gpu"), ("gpu", "pinned"), ("pinned_pool", "gpu"), ("gpu", "gpu")]
        rows = [
            *allocation(manager),
            *pinned_pool(manager),
            *(bandwidth(manager, *route) for route in routes),
        ]
    print(f"{Device().name}, Python {sys.version.split()[0]}, PyTorch {torch.__version__}\n")
    print("| Case | gpumemd | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        verdict = row.target if row.met else f"{row.target}: missed"
        print(f"| {row.case} | {row.ours} | {row.baseline} | {row.ratio:.2f}x | {verdict} |")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
