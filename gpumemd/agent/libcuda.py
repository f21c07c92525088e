"""The few driver calls that the agent needs. It never loads or starts CUDA: it waits until the job has."""

import ctypes
import functools
import os
from typing import Any

_RELAXED_CAPTURE = 2
RESERVED, RESERVED_PEAK, USED, USED_PEAK = 5, 6, 7, 8  # CUmemPool_attribute

_library: "LibCuda | None" = None


class LibCuda:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.uuid = functools.cache(self._uuid)

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def device_count(self) -> int | None:
        """None until the job has started CUDA, and in a child forked after that."""
        count = ctypes.c_int()
        return None if self._library.cuDeviceGetCount(ctypes.byref(count)) else count.value

    def relax_this_thread(self) -> None:
        """Without this, reading or trimming a pool breaks a graph capture in any other thread."""
        self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))

    def devices_in_use(self) -> list[int]:
        """Those on which the job has a context. Touching any other would create one."""
        return [device for device in range(self.device_count() or 0) if self._has_context(device)]

    def _has_context(self, device: int) -> bool:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        self._call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
        return bool(active.value)

    def _uuid(self, device: int) -> str:
        raw = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", raw, device)
        digits = raw.raw.hex()
        return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"

    def default_pool(self, device: int) -> int | None:
        pool = ctypes.c_void_p()
        return None if self._library.cuDeviceGetDefaultMemPool(ctypes.byref(pool), device) else pool.value

    def pool_attribute(self, pool: int, attribute: int) -> int:
        value = ctypes.c_uint64()
        self._call("cuMemPoolGetAttribute", ctypes.c_void_p(pool), attribute, ctypes.byref(value))
        return value.value

    def trim_pool(self, pool: int, keep_bytes: int) -> None:
        self._call("cuMemPoolTrimTo", ctypes.c_void_p(pool), ctypes.c_size_t(keep_bytes))


def started() -> LibCuda | None:
    """The driver, if the job has loaded and started it."""
    global _library
    if _library is None:
        try:
            _library = LibCuda(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY))
        except OSError:
            return None
    return None if _library.device_count() is None else _library
