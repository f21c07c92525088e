"""Allocating, filling and copying buffers in the order of one stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from gpumemd.cuda import dlpack, transfer
from gpumemd.cuda.buffer import Buffer
from gpumemd.cuda.dlpack import Array
from gpumemd.cuda.heap import Heap
from gpumemd.cuda.layout import Shape
from gpumemd.cuda.pool import MemoryPool
from gpumemd.cuda.resources import KINDS
from gpumemd.cuda.streams import ForeignStream, Lane, adopt
from gpumemd.cuda.toolkit import context_of, core, current


class BufferManager:
    """Allocates, fills and copies buffers in the order of one CUDA stream.

    `stream` is one of cuda-core, PyTorch or CuPy, or an integer handle. None makes a new stream on the
    current GPU. With `trim_pool`, closing the manager trims the GPU's pool to 0.

    Each kind of memory has a method that takes an element count or a shape, and a dtype:

    - `gpu`: from the primary pool, or like `gpu_sync` where there is no pool.
    - `gpu_sync`: plain GPU memory, which goes back to the GPU as soon as it is freed.
    - `cpu`: ordinary host memory.
    - `pinned`: page-locked host memory.
    - `pinned_pool`: the same, from a pool that keeps freed memory until a manager that used it closes.
    - `managed`: memory that migrates between the GPU and the host.
    """

    def __init__(self, stream: ForeignStream | int | None = None, trim_pool: bool = False) -> None:
        self.stream = adopt(stream)
        self.pool = MemoryPool.primary(self.stream.device)
        self._trim_pool = trim_pool
        self._lane = Lane(self.stream, context_of(self.stream), self.stream.device)
        self._heaps = {name: Heap(kind, self._lane) for name, kind in KINDS.items()}
        self._in_flight = transfer.InFlight()
        self.gpu = self._heaps["gpu"].allocate
        self.gpu_sync = self._heaps["gpu_sync"].allocate
        self.cpu = self._heaps["cpu"].allocate
        self.pinned = self._heaps["pinned"].allocate
        self.pinned_pool = self._heaps["pinned_pool"].allocate
        self.managed = self._heaps["managed"].allocate

    def allocate(self, kind: str, shape: Shape, dtype: DTypeLike = np.uint8) -> Buffer:
        """Allocate the kind of memory that the method of this name would."""
        if kind not in KINDS:
            raise ValueError(f"unknown kind of buffer {kind!r}: choose from {', '.join(KINDS)}")
        return self._heaps[kind].allocate(shape, dtype)

    def empty(self, kind: str, dtype: DTypeLike = np.uint8) -> Buffer:
        """Return a buffer that gets its memory when it is resized or reshaped."""
        return self.allocate(kind, 0, dtype)

    def fill(self, buffer: Buffer, value: complex) -> None:
        """Set every element of `buffer` to `value`."""
        if not isinstance(buffer, Buffer):
            raise TypeError(f"only a Buffer can be filled, not {type(buffer).__name__}")
        if value is None or np.ndim(value):
            raise TypeError(f"a buffer is filled with one number, not {value!r}")
        element = np.array(value, buffer.dtype)
        fill = transfer.fill_on_gpu if KINDS[buffer.kind].on_gpu else transfer.fill_on_host
        if buffer.size:
            with self._using(buffer):
                fill(buffer.ptr, buffer.nbytes, element, self.stream)

    def zero(self, buffer: Buffer) -> None:
        """Set every element of `buffer` to 0."""
        self.fill(buffer, 0)

    def copy(self, source: Array, destination: Array, *, non_blocking: bool = False) -> None:
        """Copy between buffers or foreign arrays with the same dtype and number of elements.

        A foreign destination knows nothing of this stream, so the call waits for the copy, unless told
        not to by `non_blocking`.
        """
        with self._using(source, destination):
            read, written = self._view(source), self._view(destination)
            _check_match(read, written)
            foreign = [view for view in (read, written) if not isinstance(view, Buffer)]
            # Every other kind of buffer is freed in stream order, and so outlasts the copy by itself.
            pageable = any(isinstance(view, Buffer) and view.kind == "cpu" for view in (read, written))
            wait = True  # Until the arrays are held: after Ctrl-C, the caller may drop them at once.
            try:
                transfer.copy_bytes(read.ptr, written.ptr, read.size * read.dtype.itemsize, self.stream)
                if not pageable and (non_blocking or isinstance(written, Buffer)):
                    if foreign:
                        self._in_flight.hold(foreign, self.stream)
                    wait = False
            finally:
                if wait:
                    self.stream.sync()

    def copy_from(self, source: Array, kind: str) -> Buffer:
        """Return a new buffer of `kind` with the shape, dtype and contents of `source`."""
        with current(self._lane.context):
            read = self._view(source)
            buffer = self.allocate(kind, read.shape, read.dtype)
        self.copy(source, buffer)
        return buffer

    def synchronize(self) -> None:
        """Wait for all work on the stream, and let go of the arrays that were copied."""
        self._lane.synchronize()
        self._in_flight.release_finished()

    @property
    def pool_reserved(self) -> int | None:
        """The bytes that the GPU's pool holds, or None where there is no pool."""
        return self.pool.reserved if self.pool else None

    @property
    def pool_used(self) -> int | None:
        """The bytes of the pool in live buffers, those of other managers too."""
        return self.pool.used if self.pool else None

    @property
    def pool_free(self) -> int | None:
        """The bytes of the pool that are reserved but not used."""
        return self.pool.free if self.pool else None

    def trim_to(self, nbytes: int) -> None:
        """Wait for the stream's releases, then trim the GPU's pool to no less than `nbytes`."""
        self.synchronize()
        if self.pool:
            self.pool.trim_to(nbytes)

    def close(self) -> None:
        """Wait for the stream and give back the free memory of `pinned_pool`. Live buffers stay valid."""
        self.synchronize()
        for heap in self._heaps.values():
            heap.close()
        if self._trim_pool:
            self.trim_to(0)

    def __enter__(self) -> "BufferManager":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _view(self, array: Array) -> Buffer | core.utils.StridedMemoryView:
        return array if isinstance(array, Buffer) else dlpack.borrow(array, self.stream)

    @contextmanager
    def _using(self, *arrays: Array) -> Iterator[None]:
        """Order the enclosed work after, and before, that of the managers which own `arrays`."""
        others = {array.lane for array in arrays if isinstance(array, Buffer)} - {self._lane}
        for other in others:
            self._lane.wait_for(other)
        try:
            with current(self._lane.context):
                yield
        finally:
            for other in others:
                other.wait_for(self._lane)


def _check_match(
    source: Buffer | core.utils.StridedMemoryView, destination: Buffer | core.utils.StridedMemoryView
) -> None:
    if source.dtype != destination.dtype:
        raise TypeError(f"dtype mismatch: cannot copy {source.dtype} into {destination.dtype}")
    if source.size != destination.size:
        raise ValueError(f"size mismatch: cannot copy {source.size} elements into {destination.size}")
    if not isinstance(destination, Buffer) and destination.readonly:
        raise ValueError("the destination is read-only")
