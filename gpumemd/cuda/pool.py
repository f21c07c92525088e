"""Stream-ordered pools of GPU memory."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, SupportsInt, TypeVar, cast

from gpumemd.cuda.toolkit import call, core, driver, find_device, gpu_uuid, keep_freed_memory

PRIMARY_NAME = "gpumemd"

log = logging.getLogger(__name__)

_lock = threading.RLock()
_shared: dict[tuple[Callable[[core.Device], object], int], object] = {}
_by_handle: "weakref.WeakValueDictionary[int, MemoryPool]" = weakref.WeakValueDictionary()

T = TypeVar("T")


def one_per_gpu(create: Callable[[core.Device], T], gpu: core.Device) -> T:
    """Return the pool that `create` makes for this GPU, once, and that then lasts as long as the process.

    Each pool reserves a vast range of addresses, and one that ended with its last buffer would be destroyed
    while that buffer's release is still queued, which crashes the driver.
    """
    key = create, gpu.device_id
    with _lock:
        if key not in _shared:
            _shared.setdefault(key, create(gpu))  # A signal handler may have made one meanwhile.
        return cast(T, _shared[key])


class MemoryPool:
    """A CUDA memory pool. Get one from `primary` or `wrap`.

    Any thread can read and trim it, with no current context and while a graph is being captured.
    """

    def __init__(
        self, handle: int, device: core.Device, name: str, resource: core.MemoryResource | None = None
    ) -> None:
        self.handle = handle
        self.name = name
        self.uuid = gpu_uuid(device)
        self.resource = resource

    @staticmethod
    def supported(device: core.Device | int = 0) -> bool:
        """Return whether this GPU and its driver have memory pools."""
        return bool(find_device(device).properties.memory_pools_supported)

    @staticmethod
    def primary(device: core.Device | int = 0) -> "MemoryPool | None":
        """Return gpumemd's own pool on this GPU, or None if it cannot have one."""
        return one_per_gpu(MemoryPool._create, find_device(device))

    @classmethod
    def wrap(
        cls, handle: SupportsInt, device: core.Device | int = 0, name: str | None = None
    ) -> "MemoryPool":
        """Watch a `CUmemoryPool` made elsewhere, which must outlive the result. No setting of it changes.

        A handle that is wrapped already gives the same object, under its first name.
        """
        address, gpu = int(handle), find_device(device)
        if address <= 0:
            raise ValueError(f"{handle!r} is not the handle of a memory pool")
        with _lock:
            if known := _by_handle.get(address):
                return known
            pool = cls(address, gpu, name or f"pool-{address:x}")
            taken = {PRIMARY_NAME, *(other.name for other in reported_pools() if other.uuid == pool.uuid)}
            if pool.name in taken:
                raise ValueError(f"the pool name {pool.name!r} is taken on GPU {gpu.device_id}")
            _by_handle[address] = pool
            return pool

    @classmethod
    def _create(cls, gpu: core.Device) -> "MemoryPool | None":
        if not cls.supported(gpu):
            return None
        try:
            # Without options, cuda-core would hand out the default pool, which other libraries share.
            resource = keep_freed_memory(core.DeviceMemoryResource(gpu, core.DeviceMemoryResourceOptions()))
        except (RuntimeError, core.CUDAError) as error:
            log.warning(
                "GPU %d gets plain allocations, as creating its pool failed: %s", gpu.device_id, error
            )
            return None
        pool = cls(int(resource.handle), gpu, PRIMARY_NAME, resource)
        _by_handle[pool.handle] = pool
        return pool

    @property
    def reserved(self) -> int:
        """The bytes that the pool holds of the GPU."""
        return self._read(driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)

    @property
    def used(self) -> int:
        """The bytes in live allocations."""
        return self._read(driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)

    @property
    def free(self) -> int:
        """The bytes that are reserved but not used."""
        # Another thread can grow the pool between the two readings.
        return max(self.reserved - self.used, 0)

    @property
    def reserved_peak(self) -> int:
        """The high-water mark of `reserved`."""
        return self._read(driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)

    @property
    def used_peak(self) -> int:
        """The high-water mark of `used`."""
        return self._read(driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH)

    def trim_to(self, nbytes: int) -> None:
        """Give free memory back to the GPU, keeping at least `nbytes` reserved.

        It waits for no stream, so memory whose release is still queued on one stays.
        """
        if nbytes < 0:
            raise ValueError(f"cannot trim to a negative size: {nbytes}")
        self._call(driver.cuMemPoolTrimTo, nbytes)

    def __repr__(self) -> str:
        return f"<MemoryPool {self.name} on {self.uuid}>"

    def _read(self, attribute: driver.CUmemPool_attribute) -> int:
        return int(self._call(driver.cuMemPoolGetAttribute, attribute))

    def _call(self, function: Callable[..., tuple[Any, ...]], argument: object) -> Any:
        # In any other mode, a call on a pool breaks a graph capture that is under way on any thread.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        exchange = driver.cuThreadExchangeStreamCaptureMode
        exchanged: list[tuple[Any, Any]] = []
        try:
            exchanged.extend(map(exchange, [relaxed]))  # One step, so Ctrl-C cannot lose the previous mode.
            return call(function, self.handle, argument)
        finally:
            for status, previous in exchanged:
                if status == driver.CUresult.CUDA_SUCCESS:
                    exchange(previous)


def reported_pools() -> list[MemoryPool]:
    """Return the primary pools and the wrapped ones that are still referenced. The agent calls this."""
    with _lock:
        return list(_by_handle.values())


def _leave_pools_to_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _by_handle.clear()


os.register_at_fork(after_in_child=_leave_pools_to_parent)
