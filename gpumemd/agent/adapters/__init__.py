"""One small reader for each allocator. None imports its library: it looks for it in `sys.modules`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpumemd.agent import libcuda
from gpumemd.agent.adapters import cuda_pools, cupy, jax, pytorch, rmm
from gpumemd.agent.imports import is_loaded
from gpumemd.agent.libcuda import LibCuda
from gpumemd.agent.pools import PoolReading, problem

_NEED_THE_DRIVER: dict[str, tuple[str, Callable[[Any, LibCuda], Iterable[PoolReading]]]] = {
    "cupy": ("cupy", cupy.read),
    "jax": ("jax._src.xla_bridge", jax.read),
    "rmm": ("rmm.mr", rmm.read),
    "gpumemd": ("gpumemd.cuda.pool", cuda_pools.read_ours),
}


class Adapters:
    def __init__(self) -> None:
        self._seen_in_use: set[tuple[str, str | None]] = set()

    def read(self) -> tuple[list[PoolReading], list[str]]:
        """The pools that the job has used so far, and the problem of each adapter that failed."""
        pools: list[PoolReading] = []
        problems = []
        for name, reader in _readers():
            try:
                pools += reader
            except Exception as error:
                problems.append(problem(f"adapter {name}", error))
        pools = cuda_pools.without_doubles(pools)
        self._seen_in_use.update(pool.key for pool in pools if pool.reserved_bytes or pool.used_peak_bytes)
        # The two figures are read one after the other, while the job allocates.
        return [
            pool._replace(reserved_bytes=max(pool.reserved_bytes, pool.used_bytes))
            for pool in pools
            if pool.key in self._seen_in_use
        ], problems


def _readers() -> Iterator[tuple[str, Iterable[PoolReading]]]:
    if cuda := libcuda.started():
        cuda.relax_this_thread()
    if is_loaded("torch"):
        yield "pytorch", pytorch.read(sys.modules["torch"], cuda)
        yield "pytorch-pinned", pytorch.read_pinned(sys.modules["torch"])
    if cuda:
        for name, (module, read) in _NEED_THE_DRIVER.items():
            if is_loaded(module):
                yield name, read(sys.modules[module], cuda)
        yield "cuda-default", cuda_pools.read_default(cuda)
