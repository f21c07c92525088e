"""The three NVML calls that most of our time goes to, made on pynvml's own function pointers.

pynvml's wrappers call each list twice, the first time for its size, and build an object for every entry. The
driver does all the work both times. These raise `NVMLError` as the wrappers do.
"""

import ctypes
import struct
from typing import Any

import pynvml

from gpumemd.sampling.readings import Memory, Sizes

PROCESS = struct.Struct("IQII")  # nvmlProcessInfo_t: PID, bytes, and two instance IDs.
UTILIZATION = struct.Struct("IQIIII")  # nvmlProcessUtilizationSample_t: PID, time, SM percent, and others.
UNKNOWN_SIZE = 2**64 - 1
_FIRST_GUESS = 256


class MemoryCall:
    """The v2 struct, like nvidia-smi, keeps the driver's reserve apart. Drivers before 510 have only v1."""

    def __init__(self, api: Any, handle: Any, v2: bool) -> None:
        self._call = api._nvmlGetFunctionPointer("nvmlDeviceGetMemoryInfo" + "_v2" * v2)
        self._handle, self._v2 = handle, v2
        self._words = (ctypes.c_uint64 * (5 if v2 else 3))(pynvml.nvmlMemory_v2)

    def used(self) -> int:
        if status := self._call(self._handle, self._words):
            raise pynvml.NVMLError(status)
        used: int = self._words[-1]
        return used

    def read(self) -> Memory:
        used, words = self.used(), self._words
        return (
            Memory(words[1], used, words[3], words[2]) if self._v2 else Memory(words[0], used, words[1], None)
        )


def process_sizes(api: Any, function: str, handle: Any) -> Sizes:
    call = api._nvmlGetFunctionPointer(function)
    entries = _fetch(PROCESS, lambda buffer, count: call(handle, count, buffer))
    return {pid: None if size == UNKNOWN_SIZE else size for pid, size, _, _ in entries}


def process_utilization(api: Any, handle: Any, since_microseconds: int) -> list[tuple[int, int]]:
    """PIDs with the percent of time in which their kernels ran. An idle process has no sample."""
    call = api._nvmlGetFunctionPointer("nvmlDeviceGetProcessUtilization")
    since = ctypes.c_ulonglong(since_microseconds)
    try:
        samples = _fetch(UTILIZATION, lambda buffer, count: call(handle, buffer, count, since))
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_FOUND:
            raise
        return []
    return [(pid, percent) for pid, _, percent, *_ in samples if pid and percent <= 100]


def _fetch(entry: struct.Struct, call: Any, room: int = _FIRST_GUESS) -> Any:
    buffer, count = (ctypes.c_char * (room * entry.size))(), (ctypes.c_uint * 1)(room)
    status = call(buffer, count)
    if status == pynvml.NVML_ERROR_INSUFFICIENT_SIZE and count[0] > room:
        return _fetch(entry, call, 2 * count[0])
    if status:
        raise pynvml.NVMLError(status)
    return entry.iter_unpack(memoryview(buffer).cast("B")[: count[0] * entry.size])
