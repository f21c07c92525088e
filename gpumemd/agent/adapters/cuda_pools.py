"""CUDA's own stream-ordered pools: each device's default pool, and those of `gpumemd.cuda`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gpumemd.agent.libcuda import RESERVED, RESERVED_PEAK, USED, USED_PEAK, LibCuda
from gpumemd.agent.pools import PoolReading, clean_name


def read_default(cuda: LibCuda, name: str = "cuda-default") -> Iterator[PoolReading]:
    for device in cuda.devices_in_use():
        if handle := cuda.default_pool(device):
            yield _read(cuda, name, cuda.uuid(device), handle)


def read_ours(module: Any, cuda: LibCuda) -> Iterator[PoolReading]:
    for pool in module.reported_pools():
        # The pool's own method keeps it, and so its handle, alive until it is trimmed.
        yield _read(cuda, clean_name(pool.name), pool.uuid, pool.handle)._replace(trim=pool.trim_to)


def _read(cuda: LibCuda, name: str, uuid: str, handle: int) -> PoolReading:
    attribute = partial(cuda.pool_attribute, handle)
    return PoolReading(
        name,
        uuid,
        attribute(RESERVED),
        attribute(USED),
        attribute(USED_PEAK),
        attribute(RESERVED_PEAK),
        trim=partial(cuda.trim_pool, handle),
        handle=handle,
    )


def without_doubles(pools: list[PoolReading]) -> list[PoolReading]:
    """A CUDA pool that several adapters see goes under the first one's name."""
    return list({pool.handle or pool.key: pool for pool in reversed(pools)}.values())[::-1]
