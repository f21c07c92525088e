"""JAX's allocator, which never gives memory back."""

from collections.abc import Iterator
from typing import Any

from gpumemd.agent.libcuda import LibCuda
from gpumemd.agent.pools import PoolReading


def read(xla_bridge: Any, cuda: LibCuda) -> Iterator[PoolReading]:
    backend = xla_bridge._backends.get("cuda")  # The public ways to ask would start JAX, with a context.
    for device in backend.local_devices() if backend else ():
        stats = device.memory_stats() or {}
        if "pool_bytes" in stats:
            yield PoolReading(
                "jax",
                cuda.uuid(device.local_hardware_id),
                stats["pool_bytes"],
                stats["bytes_in_use"],
                stats["peak_bytes_in_use"],
                stats.get("peak_pool_bytes"),
                limit_bytes=stats.get("bytes_limit") or None,
            )
