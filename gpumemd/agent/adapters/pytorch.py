"""PyTorch's caching allocator with each back end, and its pinned memory."""

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from gpumemd.agent import libcuda
from gpumemd.agent.adapters import cuda_pools
from gpumemd.agent.adapters.pytorch_graphs import graph_pools
from gpumemd.agent.libcuda import LibCuda
from gpumemd.agent.pools import PoolReading

NAME = "pytorch"
ASYNC_BACKEND = "cudaMallocAsync"

# By UUID: the highest used and reserved bytes that `reset_peak_memory_stats` has erased.
_erased_peaks: dict[str | None, tuple[int, int]] = {}


def read(torch: Any, cuda: LibCuda | None) -> Iterator[PoolReading]:
    if not torch.cuda.is_initialized():
        return
    if allocator(torch) == ASYNC_BACKEND:
        # Its pool is the default CUDA pool, which is read and trimmed without synchronizing the device.
        yield from map(_with_erased_peaks, cuda_pools.read_default(cuda, NAME) if cuda else ())
        return
    for device in cuda.devices_in_use() if cuda else range(torch.cuda.device_count()):
        yield read_device(torch, device)


def read_device(torch: Any, device: int, has_failed: bool = False) -> PoolReading:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
    in_graphs = min(
        graph_pools.idle_bytes(torch, device, stats, has_failed), reserved["current"] - used["current"]
    )
    pool = PoolReading(
        NAME,
        uuid(torch, device),
        reserved["current"],
        used["current"] + in_graphs,
        max(used["peak"], used["current"] + in_graphs),
        reserved.get("peak"),
        graph_bytes=in_graphs or None,
        failed_allocations=stats.get("num_ooms"),
        retried_allocations=stats.get("num_alloc_retries"),
        trim=partial(_empty_cache, torch, device),
    )
    return _with_erased_peaks(pool)


def keep_peaks(torch: Any, device: int) -> None:
    """Note the allocator's marks, which the job is about to reset."""
    stats, gpu = torch.cuda.memory_stats_as_nested_dict(device), uuid(torch, device)
    used, reserved = _erased_peaks.get(gpu, (0, 0))
    _erased_peaks[gpu] = (
        max(used, stats["allocated_bytes"]["all"]["peak"]),
        max(reserved, stats["reserved_bytes"]["all"]["peak"]),
    )


def _with_erased_peaks(pool: PoolReading) -> PoolReading:
    if pool.gpu not in _erased_peaks:
        return pool
    used, reserved = _erased_peaks[pool.gpu]
    return pool._replace(
        used_peak_bytes=max(used, pool.used_peak_bytes or 0),
        reserved_peak_bytes=max(reserved, pool.reserved_peak_bytes or 0),
    )


def read_pinned(torch: Any) -> Iterator[PoolReading]:
    if not torch.cuda.is_initialized() or not hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        return
    stats = torch.cuda.host_memory_stats_as_nested_dict()
    # What older releases call reserved and allocated, newer ones call allocated and active.
    names = (
        ("allocated_bytes", "active_bytes")
        if "active_bytes" in stats
        else ("reserved_bytes", "allocated_bytes")
    )
    reserved, used = (stats[name] for name in names)
    # Its peak is a sum of each block size's own peak, and so no true one.
    # And PyTorch 2.11 misses some frees, so that its live figure can outgrow the pool.
    yield PoolReading(f"{NAME}-pinned", None, reserved["current"], min(used["current"], reserved["current"]))


def allocator(torch: Any) -> str:
    backend: str = getattr(
        torch.cuda, "get_allocator_backend", lambda: "native"
    )()  # PyTorch 1 has only that.
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    is_expandable = backend == "native" and re.search(r"expandable_segments\s*:\s*True", settings)
    return "expandable_segments" if is_expandable else backend


def uuid(torch: Any, device: int) -> str:
    from_driver = libcuda.started()
    return from_driver.uuid(device) if from_driver else f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def _empty_cache(torch: Any, device: int, keep_bytes: int) -> None:
    with torch.cuda.device(device):  # Or this thread would create a context on GPU 0.
        torch.cuda.empty_cache()
