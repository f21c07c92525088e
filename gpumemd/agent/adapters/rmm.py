"""RAPIDS' memory manager, where the job has switched its statistics on."""

from collections.abc import Iterator
from typing import Any

from gpumemd.agent.libcuda import LibCuda
from gpumemd.agent.pools import PoolReading


def read(mr: Any, cuda: LibCuda) -> Iterator[PoolReading]:
    for device in cuda.devices_in_use():
        chain = [mr.get_per_device_resource(device)]
        while hasattr(chain[-1], "get_upstream"):
            chain.append(chain[-1].get_upstream())
        counts = next((each.allocation_counts for each in chain if hasattr(each, "allocation_counts")), None)
        if counts is None:
            continue
        # With no pool below it, all that it holds is live.
        reserved = next(
            (each.pool_size() for each in chain if hasattr(each, "pool_size")), counts.current_bytes
        )
        yield PoolReading("rmm", cuda.uuid(device), reserved, counts.current_bytes, counts.peak_bytes)
