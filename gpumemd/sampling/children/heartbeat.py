"""Shared memory in which a sampler says what it is doing, so that a hang or crash has an address."""

import mmap
import os
import time

_SIZE = 16
_NO_GPU = -1


class Pulse:
    def __init__(self, descriptor: int) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, _SIZE)).cast("d")

    @staticmethod
    def allocate() -> int:
        descriptor = os.memfd_create("gpumemd-pulse")
        os.ftruncate(descriptor, _SIZE)
        return descriptor

    def promise(self, seconds: float) -> None:
        """Between GPUs now, and back within this time."""
        self._cells[0] = _NO_GPU
        self._cells[1] = time.monotonic() + seconds

    def enter(self, gpu: int) -> None:
        self._cells[0] = gpu

    @property
    def gpu(self) -> int | None:
        return None if self._cells[0] == _NO_GPU else int(self._cells[0])

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._cells[1]
