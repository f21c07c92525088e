"""CuPy's default memory pool."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gpumemd.agent.libcuda import LibCuda
from gpumemd.agent.pools import PoolReading


def read(cupy: Any, cuda: LibCuda) -> Iterator[PoolReading]:
    pool = cupy.get_default_memory_pool()
    for device in cuda.devices_in_use():
        # The pool answers for this thread's device. Not `with`, whose exit would create a context on GPU 0.
        cupy.cuda.Device(device).use()
        yield PoolReading(
            "cupy",
            cuda.uuid(device),
            pool.total_bytes(),
            pool.used_bytes(),
            limit_bytes=pool.get_limit() or None,
            trim=partial(_free_cache, cupy, device),
        )


def _free_cache(cupy: Any, device: int, keep_bytes: int) -> None:
    cupy.cuda.Device(device).use()
    cupy.get_default_memory_pool().free_all_blocks()
