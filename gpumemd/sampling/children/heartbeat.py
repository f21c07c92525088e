"""Shared memory in which a sampler records which GPU it is reading, so the parent knows which one hung."""

import ctypes
import mmap
import os
import time

_SIZE = 16
_NO_GPU = -1


class Heartbeat:
    """With no descriptor, nobody listens."""

    def __init__(self, descriptor: int = -1) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, _SIZE)).cast("d")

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
        self._cells[0] = _NO_GPU
        self._cells[1] = time.monotonic() + seconds

    def enter(self, gpu: int) -> None:
        self._cells[0] = gpu

    @property
    def gpu(self) -> int | None:
        return None if self._cells[0] == _NO_GPU else int(self._cells[0])

    @property
    def seconds_left(self) -> float:
        return self._cells[1] - time.monotonic()
