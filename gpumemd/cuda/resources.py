"""The memory resource behind each kind of buffer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpumemd.cuda.pool import MemoryPool, one_per_gpu
from gpumemd.cuda.toolkit import call, context_of, core, current, driver, keep_freed_memory


class PlainGpuResource(core.MemoryResource):  # type: ignore[misc]
    """`cuMemAlloc`, for which cuda-core has no public resource."""

    is_device_accessible = True

    def __init__(self, stream: core.Stream) -> None:
        self._context = context_of(stream)

    def allocate(self, size: int, *, stream: core.Stream) -> core.Buffer:
        with current(self._context):
            return core.Buffer.from_handle(int(self._reserve(size)), size, mr=self, stream=stream)

    def deallocate(self, ptr: int, size: int, *, stream: core.Stream) -> None:
        stream.sync()
        call(driver.cuMemFree, ptr)

    def _reserve(self, size: int) -> Any:
        return call(driver.cuMemAlloc, size)


class ManagedResource(PlainGpuResource):
    """`cuMemAllocManaged`. cuda-core's resource is a pool, in which driver 580 can zero a live buffer."""

    is_host_accessible = is_managed = True

    def _reserve(self, size: int) -> Any:
        return call(driver.cuMemAllocManaged, size, driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)


class PinnedResource:
    """cuda-core's page-locked memory, freed only once the stream has finished with it."""

    def __init__(self, stream: core.Stream) -> None:
        self._context = context_of(stream)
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


def _new_pinned_pool(_: core.Device) -> core.MemoryResource:
    return keep_freed_memory(core.PinnedMemoryResource(core.PinnedMemoryResourceOptions()))


def _pinned_pool(stream: core.Stream) -> core.MemoryResource:
    return one_per_gpu(_new_pinned_pool, stream.device)


@dataclass(frozen=True)
class Kind:
    """A kind of memory. `on_gpu` and `on_host` say on which side other libraries can view it."""

    name: str
    counted_as: str
    resource_for: Callable[[core.Stream], core.MemoryResource]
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
        Kind("managed", "managed", ManagedResource, on_gpu=True, on_host=True),
    )
}
