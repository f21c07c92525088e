"""One small reader for each allocator. None imports its library: it looks for it in `sys.modules`."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpumemd.agent import libcuda
from gpumemd.agent.adapters import cuda_pools, cupy, jax, pytorch, rmm
from gpumemd.agent.failures import Failure
from gpumemd.agent.libcuda import LibCuda
from gpumemd.agent.pools import PoolReading

_NEED_THE_DRIVER: dict[str, Callable[[Any, LibCuda], Iterable[PoolReading]]] = {
    "cupy": cupy.read,
    "jax._src.xla_bridge": jax.read,
    "rmm.mr": rmm.read,
    "gpumemd.cuda.pool": cuda_pools.read_ours,
}


class Adapters:
    def __init__(self, on_oom: Callable[[Failure], None]) -> None:
        self._seen_in_use: set[tuple[str, str | None]] = set()
        pytorch.observer.report_to(on_oom)

    @property
    def observes_pytorch(self) -> bool:
        return pytorch.observer.has_fired

    def read(self) -> list[PoolReading]:
        """The pools that the job has used so far. An adapter that fails does so alone."""
        pools: list[PoolReading] = []
        for reader in _readers():
            with contextlib.suppress(Exception):  # Such as a library that is half imported, or on RMM.
                pools += reader
        pools = cuda_pools.without_doubles(pools)
        self._seen_in_use.update(pool.key for pool in pools if pool.reserved_bytes or pool.used_peak_bytes)
        # The two figures are read one after the other, while the job allocates.
        return [
            pool._replace(reserved_bytes=max(pool.reserved_bytes, pool.used_bytes))
            for pool in pools
            if pool.key in self._seen_in_use
        ]


def _readers() -> Iterator[Iterable[PoolReading]]:
    if cuda := libcuda.started():
        cuda.relax_this_thread()
    if torch := sys.modules.get("torch"):
        yield pytorch.read(torch, cuda)
        yield pytorch.read_pinned(torch)
    if cuda:
        for name, read in _NEED_THE_DRIVER.items():
            if module := sys.modules.get(name):
                yield read(module, cuda)
        yield cuda_pools.read_default(cuda)
