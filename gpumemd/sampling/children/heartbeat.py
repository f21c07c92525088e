"""Shared memory in which a sampler records which GPU it is reading, so the parent knows which one hung."""

import ctypes
import mmap
import os
import time

_SIZE = 16
GPU_CELL, DEADLINE_CELL = 0, 1
NO_GPU = -1


class Heartbeat:
    """With no descriptor, nobody listens."""

    def __init__(self, descriptor: int = -1) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, _SIZE)).cast("d")

    @staticmethod
    def allocate() -> int:
        # Not all builds of Python have `os.memfd_create`, and a container may have nowhere to put a file.
        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"gpumemd-heartbeat", 1)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(descriptor, _SIZE)
        return descriptor

    def promise(self, seconds: float) -> None:
        """Between GPUs now, and back within this time."""
        self.cells[GPU_CELL] = NO_GPU
        self.cells[DEADLINE_CELL] = time.monotonic() + seconds

    def enter(self, gpu: int) -> None:
        self.cells[GPU_CELL] = gpu

    @property
    def gpu(self) -> int | None:
        return None if self.cells[GPU_CELL] == NO_GPU else int(self.cells[GPU_CELL])

    @property
    def seconds_left(self) -> float:
        return self.cells[DEADLINE_CELL] - time.monotonic()
