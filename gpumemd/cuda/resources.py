"""The memory resource behind each kind of buffer."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpumemd.cuda.pool import MemoryPool
from gpumemd.cuda.toolkit import call, core, current, driver, keep_freed_memory

ResourceFinder = Callable[[core.Stream], core.MemoryResource]


class PlainGpuResource(core.MemoryResource):  # type: ignore[misc]
    """`cuMemAlloc`, for which cuda-core has no public resource."""

    is_device_accessible = True

    def __init__(self, stream: core.Stream) -> None:
        self._context = stream.context

    def allocate(self, size: int, *, stream: core.Stream) -> core.Buffer:
        with current(self._context):
            return core.Buffer.from_handle(int(call(driver.cuMemAlloc, size)), size, mr=self, stream=stream)

    def deallocate(self, ptr: int, size: int, *, stream: core.Stream) -> None:
        stream.sync()
        call(driver.cuMemFree, ptr)


class PinnedResource:
    """cuda-core's page-locked memory, freed only once the stream has finished with it."""

    def __init__(self, stream: core.Stream) -> None:
        self._context = stream.context
        self._resource = core.LegacyPinnedMemoryResource()

    def allocate(self, size: int, *, stream: core.Stream) -> core.Buffer:
        with current(self._context):
            memory = self._resource.allocate(size)
            memory.set_deallocation_stream(stream)
        return memory


class PageableResource:
    """Ordinary host memory, from NumPy."""

    def allocate(self, size: int, *, stream: core.Stream) -> core.Buffer:
        array = np.empty(size, np.uint8)
        return core.Buffer.from_handle(array.ctypes.data, size, owner=array)


def _gpu_pool(stream: core.Stream) -> core.MemoryResource:
    pool = MemoryPool.primary(stream.device)
    return pool.resource if pool else PlainGpuResource(stream)


def one_per_gpu(create: Callable[[], core.MemoryResource]) -> ResourceFinder:
    """Share a pool for the life of the process.

    Each pool reserves a vast range of addresses, and one that ended with its last buffer would be destroyed
    while that buffer's release is still queued.
    """
    pools: dict[int, core.MemoryResource] = {}
    lock = threading.RLock()

    def find(stream: core.Stream) -> core.MemoryResource:
        gpu = stream.device.device_id
        with lock:
            if gpu not in pools:
                pools[gpu] = create()
            return pools[gpu]

    return find


@one_per_gpu
def _pinned_pool() -> core.MemoryResource:
    return keep_freed_memory(core.PinnedMemoryResource(core.PinnedMemoryResourceOptions()))


@one_per_gpu
def _managed_pool() -> core.MemoryResource:
    return core.ManagedMemoryResource(core.ManagedMemoryResourceOptions())


@dataclass(frozen=True)
class Kind:
    """A kind of memory. `on_gpu` and `on_host` say on which side other libraries can view it."""

    name: str
    counted_as: str
    resource_for: ResourceFinder
    on_gpu: bool = False
    on_host: bool = False
    trimmed_on_close: bool = False


KINDS = {
    kind.name: kind
    for kind in (
        Kind("gpu", "gpu", _gpu_pool, on_gpu=True),
        Kind("gpu_sync", "gpu", PlainGpuResource, on_gpu=True),
        Kind("cpu", "cpu", lambda _: PageableResource(), on_host=True),
        Kind("pinned", "pinned", PinnedResource, on_host=True),
        Kind("pinned_pool", "pinned_pool", _pinned_pool, on_host=True, trimmed_on_close=True),
        Kind("managed", "managed", _managed_pool, on_gpu=True, on_host=True),
    )
}
