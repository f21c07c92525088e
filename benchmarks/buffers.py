"""Compare BufferManager with bare cuda-core and with PyTorch. It needs a GPU, the cuda extra and torch.

A round times one side right after the other, and each figure is a median over the rounds, the ratio too: a
virtual machine's speed can halve from one second to the next. A missed target exits with 1.
"""

import sys
from collections.abc import Callable, Iterator
from math import prod
from statistics import median
from timeit import timeit
from typing import NamedTuple

import numpy as np
import torch
from cuda.core import Device

from gpumemd.cuda import BufferManager
from gpumemd.units import GIB, MIB, format_bytes

COPIES_PER_ROUND = 5


class Race(NamedTuple):
    """Seconds per call, and how many times as long ours takes."""

    ours: float
    baseline: float
    ratio: float

    def in_microseconds(self) -> str:
        return f"{self.ours * 1e6:.2f} us | {self.baseline * 1e6:.2f} us"


class Row(NamedTuple):
    case: str
    figures: str
    target: str = "none"
    met: bool = True


def race(ours: Callable[[], object], baseline: Callable[[], object], calls: int, rounds: int) -> Race:
    ours()
    baseline()
    pairs = [(timeit(ours, number=calls), timeit(baseline, number=calls)) for _ in range(rounds)]
    our_times, baseline_times = zip(*pairs, strict=True)
    return Race(median(our_times) / calls, median(baseline_times) / calls, median(a / b for a, b in pairs))


def allocation(case: str, ours: Callable[[], object], bare: Callable[[], object]) -> Row:
    times = race(ours, bare, calls=1000, rounds=201)
    figures = f"{times.in_microseconds()} | {times.ratio:.2f}x"
    return Row(f"Allocate and free {case}", figures, "at most 2x", times.ratio <= 2)


def by_bytes(manager: BufferManager, nbytes: int) -> Row:
    resource, stream = manager.pool.resource, manager.stream
    return allocation(
        f"{format_bytes(nbytes)} of `gpu`, against bare cuda-core",
        lambda: manager.gpu(nbytes).close(),
        lambda: resource.allocate(nbytes, stream=stream).close(),
    )


def by_count(manager: BufferManager, count: int) -> Row:
    resource, stream, dtype = manager.pool.resource, manager.stream, np.float32
    return allocation(
        f"{count:,} floats, against cuda-core with `count * 4`",
        lambda: manager.gpu(count, dtype).close(),
        lambda: resource.allocate(count * 4, stream=stream).close(),
    )


def by_shape(manager: BufferManager, shape: tuple[int, ...]) -> Iterator[Row]:
    """cuda-core takes only bytes, which its user works out each time or has ready."""
    resource, stream, dtype, nbytes = manager.pool.resource, manager.stream, np.float32, prod(shape) * 4
    yield allocation(
        f"{shape} floats, against cuda-core with `prod(shape) * 4`",
        ours := lambda: manager.gpu(shape, dtype).close(),
        lambda: resource.allocate(prod(shape) * 4, stream=stream).close(),
    )
    ready = allocation("", ours, lambda: resource.allocate(nbytes, stream=stream).close())
    yield Row("The same, against cuda-core with a ready byte count", ready.figures)


def pinned_pool(manager: BufferManager) -> Row:
    times = race(lambda: manager.pinned_pool(MIB).close(), lambda: manager.pinned(MIB).close(), 50, 21)
    return Row(
        "Allocate and free 1 MiB of `pinned_pool`, against `pinned`",
        f"{times.in_microseconds()} | {1 / times.ratio:.0f}x faster",
        "10x faster",
        times.ratio <= 0.1,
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

    times = race(copy_buffers, copy_tensors, calls=1, rounds=21)
    ours, theirs, share = COPIES_PER_ROUND / times.ours, COPIES_PER_ROUND / times.baseline, 1 / times.ratio
    return Row(
        f"Copy 1 GiB from `{source_kind}` to `{destination_kind}`, against PyTorch",
        f"{ours:.1f} GiB/s | {theirs:.1f} GiB/s | {share:.2f}x",
        "at least 0.95x",
        share >= 0.95,
    )


def main() -> int:
    with BufferManager(trim_pool=True) as manager:
        routes = [("pinned", "gpu"), ("gpu", "pinned"), ("pinned_pool", "gpu"), ("gpu", "gpu")]
        rows = [
            *(by_bytes(manager, nbytes) for nbytes in (256, MIB, GIB)),
            by_count(manager, 1_000_000),
            *by_shape(manager, (512, 512)),
            *by_shape(manager, (16, 16, 1024, 1024)),
            pinned_pool(manager),
            *(bandwidth(manager, *route) for route in routes),
        ]
    print(f"{Device().name}, Python {sys.version.split()[0]}, PyTorch {torch.__version__}\n")
    print("| Case | gpumemd | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        print(f"| {row.case} | {row.figures} | {row.target}{'' if row.met else ': missed'} |")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
