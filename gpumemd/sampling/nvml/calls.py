"""The three NVML calls that most of our time goes to, made on pynvml's own function pointers.

pynvml's wrappers call each list twice, the first time for its size, and build an object for every entry. The
driver does all the work both times. These raise `NVMLError` as the wrappers do. A figure that cannot be true
comes back as None.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import pynvml

from gpumemd.sampling.nvml.driver import if_offered
from gpumemd.sampling.readings import Memory, Sizes

MEMORY_V1 = struct.Struct("QQQ")  # nvmlMemory_t: total, free, used.
MEMORY_V2 = struct.Struct("IQQQQ")  # nvmlMemory_v2_t: version, total, reserved, free, used.
PROCESS = struct.Struct("IQII")  # nvmlProcessInfo_t: PID, bytes, and two instance IDs.
WIDE_PROCESS = struct.Struct("IQIIQ")  # The same in early R535 drivers, which add the protected bytes.
UTILIZATION = struct.Struct("IQIIII")  # nvmlProcessUtilizationSample_t: PID, time, SM percent, and others.

_MEMORY_V2_VERSION = 2 << 24 | MEMORY_V2.size
_MOST_BYTES = 2**46  # 64 TiB, the limit on sizes where the capacity is not known.
_MOST_PID = 2**31 - 1
_FIRST_ENTRIES, _MOST_ENTRIES = 256, 2**20

Probe = tuple[Callable[[Any, Any], int], Any, Any, bytes]
"""The driver's function, the handle and buffer to call it with, and what it puts there if nothing is new."""


class MemoryCall:
    """The v2 struct, like nvidia-smi, keeps the driver's reserve apart. Drivers before 510 have only v1."""

    def __init__(self, api: Any, handle: Any, v2: bool) -> None:
        self._call = api._nvmlGetFunctionPointer("nvmlDeviceGetMemoryInfo" + "_v2" * v2)
        self._handle, self._v2 = handle, v2
        self._buffer = ctypes.create_string_buffer(MEMORY_V2.pack(_MEMORY_V2_VERSION, 0, 0, 0, 0))
        # The v1 call is the cheaper one. Where it is gone, every probe fails and so is followed by a read.
        self._probe_call = if_offered(api._nvmlGetFunctionPointer, "nvmlDeviceGetMemoryInfo") or self._call
        self._probe_buffer = ctypes.create_string_buffer(MEMORY_V1.size)
        self._last_bytes = b""
        self._last: Memory | None = None
        self.most_bytes = _MOST_BYTES
        """No size on this GPU can be larger."""

    def read(self) -> Memory | None:
        """None for a GPU with no memory of its own, such as a Jetson's."""
        if status := self._call(self._handle, self._buffer):
            raise pynvml.NVMLError(status)
        if (data := self._buffer.raw) != self._last_bytes:  # At most ticks, nothing has changed.
            self._last_bytes, self._last = data, self._decode()
        return self._last

    def probe(self, used: int | None) -> Probe:
        """For a caller that only wants to know whether the used bytes are still these."""
        capacity, last_used, free, reserved = self._last or Memory(None, None, None, None)
        expected = b""
        if capacity and free is not None and used is not None and used == last_used:
            expected = MEMORY_V1.pack(capacity, free, used + (reserved or 0))
        return self._probe_call, self._handle, self._probe_buffer, expected

    def _decode(self) -> Memory | None:
        if self._v2:
            _, capacity, reserved, free, used = MEMORY_V2.unpack_from(self._buffer)
        else:
            reserved, (capacity, free, used) = None, MEMORY_V1.unpack_from(self._buffer)
        if not capacity:
            return None
        if capacity > _MOST_BYTES:
            capacity = None
        most = self.most_bytes = capacity or self.most_bytes
        if used > most:  # The driver works one of these out from the other.
            used = free = None
        return Memory(capacity, used, at_most(free, most), at_most(reserved, most))


def at_most(size: int | None, most: int) -> int | None:
    return None if size is None or size > most else size


def may_have_wide_entries(driver_version: str | None) -> bool:
    branch, release, *_ = f"{driver_version}.".split(".")
    return branch == "535" and release.isdecimal() and int(release) < 113


def process_sizes(api: Any, function: str, handle: Any, most_bytes: int, may_be_wide: bool) -> Sizes:
    """An entry whose PID cannot be one is left out, so its memory belongs to no process."""
    call = api._nvmlGetFunctionPointer(function)
    data, count = _fetch(WIDE_PROCESS.size, lambda buffer, count: call(handle, count, buffer))
    layout = WIDE_PROCESS if may_be_wide and _is_wide(data, count) else PROCESS
    return {
        entry[0]: entry[1] if entry[1] <= most_bytes else None
        for entry in layout.iter_unpack(data[: count * layout.size])
        if 0 < entry[0] <= _MOST_PID
    }


def _is_wide(data: memoryview, count: int) -> bool:
    """Wide entries run past the end of narrow ones, and have zeros in place of the second one's PID."""
    return any(data[count * PROCESS.size :]) or (count > 1 and not PROCESS.unpack_from(data, PROCESS.size)[0])


def process_utilization(api: Any, handle: Any, since_microseconds: int) -> list[tuple[int, int | None]]:
    """PIDs with the percent of time in which their kernels ran. An idle process has no sample."""
    call = api._nvmlGetFunctionPointer("nvmlDeviceGetProcessUtilization")
    since = ctypes.c_ulonglong(since_microseconds)
    try:
        data, _ = _fetch(UTILIZATION.size, lambda buffer, count: call(handle, buffer, count, since))
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_FOUND:
            raise
        return []
    return [(pid, at_most(percent, 100)) for pid, _, percent, *_ in UTILIZATION.iter_unpack(data)]


def _fetch(
    entry_bytes: int, call: Callable[[Any, Any], int], room: int = _FIRST_ENTRIES
) -> tuple[memoryview, int]:
    """Have the driver fill an array. Returns the bytes of its entries, and their number."""
    buffer, count = (ctypes.c_char * (room * entry_bytes))(), (ctypes.c_uint * 1)(room)
    status = call(buffer, count)
    if status == pynvml.NVML_ERROR_INSUFFICIENT_SIZE and room < count[0] <= _MOST_ENTRIES:
        return _fetch(entry_bytes, call, 2 * count[0])
    if status or count[0] > room:
        raise pynvml.NVMLError(status or pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
    return memoryview(buffer).cast("B")[: count[0] * entry_bytes], count[0]
