"""PyTorch's caching allocator with each back end, its pinned memory, and its failed allocations."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from gpumemd.agent import libcuda
from gpumemd.agent.adapters import cuda_pools
from gpumemd.agent.failures import Failure
from gpumemd.agent.libcuda import LibCuda
from gpumemd.agent.pools import PoolReading

NAME = "pytorch"


def read(torch: Any, cuda: LibCuda | None) -> Iterator[PoolReading]:
    observer.attach_when_cuda_starts()
    if not torch.cuda.is_initialized():
        return
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        # Its pool is the default CUDA pool, which is read and trimmed without synchronizing the device.
        yield from cuda_pools.read_default(cuda, NAME) if cuda else ()
        return
    for device in cuda.devices_in_use() if cuda else range(torch.cuda.device_count()):
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, used = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
        yield PoolReading(
            NAME,
            _uuid(torch, device),
            reserved["current"],
            used["current"],
            used["peak"],
            failed_allocations=stats.get("num_ooms"),
            retried_allocations=stats.get("num_alloc_retries"),
            trim=partial(_empty_cache, torch, device),
        )


def read_pinned(torch: Any) -> Iterator[PoolReading]:
    if not torch.cuda.is_initialized():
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


def _uuid(torch: Any, device: int) -> str:
    from_driver = libcuda.started()
    return from_driver.uuid(device) if from_driver else f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def _empty_cache(torch: Any, device: int, keep_bytes: int) -> None:
    with torch.cuda.device(device):  # Or this thread would create a context on GPU 0.
        torch.cuda.empty_cache()


class OomObserver:
    """Hears of each failed allocation, caught or not.

    Attaching it would start CUDA, so that is queued until the job does. The queue must be joined before a
    quick job has failed and gone, so this sits on `sys.meta_path`, finds nothing, and sees PyTorch load.
    """

    def __init__(self) -> None:
        self.has_fired = False
        self._queued = False
        self._on_oom: Callable[[Failure], None] = lambda failure: None

    def report_to(self, on_oom: Callable[[Failure], None]) -> None:
        self._on_oom = on_oom
        self.attach_when_cuda_starts()
        if not self._queued and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not self._queued and name.startswith("torch"):
            self.attach_when_cuda_starts()

    def attach_when_cuda_starts(self) -> None:
        module = sys.modules.get("torch.cuda")
        if self._queued or not module or getattr(module.__spec__, "_initializing", False):
            return
        self._queued = True
        with contextlib.suppress(Exception):
            module._lazy_call(self._attach)

    def _attach(self) -> None:
        with contextlib.suppress(Exception):  # The async back end has no observers.
            sys.modules["torch"]._C._cuda_attach_out_of_memory_observer(self._observe)

    def _observe(self, device: int, requested: int, allowed: int, free: int) -> None:
        self.has_fired = True
        with contextlib.suppress(Exception):
            torch = sys.modules["torch"]
            is_limited = allowed < torch.cuda.get_device_properties(device).total_memory
            self._on_oom(Failure(requested, _uuid(torch, device), allowed if is_limited else None))


observer = OomObserver()
