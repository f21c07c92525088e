"""A typed, shaped block of memory."""

import os
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from gpumemd.cuda import dlpack, transfer
from gpumemd.cuda.layout import Shape, checked_shape
from gpumemd.cuda.streams import Lane
from gpumemd.cuda.toolkit import core, current

if TYPE_CHECKING:
    from gpumemd.cuda.heap import Heap


class Allocation:
    """Memory that a buffer shares with its views. It is freed, and uncounted, with the last of them.

    Reference counting does both, once, with no Python code that a second thread or Ctrl-C could upset.
    """

    __slots__ = ("__weakref__", "guard", "memory")

    memory: core.Buffer
    guard: "_OtherStreamsGuard"  # Set once another stream has a view.


class _OtherStreamsGuard:
    """Holds memory until the whole GPU is done: other streams may be destroyed, so cannot be asked."""

    def __init__(self, memory: core.Buffer, lane: Lane) -> None:
        self._memory, self._lane, self._pid = memory, lane, os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():  # A forked child cannot use CUDA.
            self._lane.synchronize_gpu()


class Buffer:
    """C-contiguous elements of one dtype, from a `BufferManager`. They start out uninitialized.

    The memory is freed once the buffer is closed or dropped and no view of it is left.
    """

    __slots__ = ("_allocation", "_dtype", "_heap", "_shape")

    _allocation: Allocation | None
    _heap: "Heap"
    # These two are kept as the caller spelled them, which makes allocating cheaper.
    _dtype: DTypeLike
    _shape: Shape

    @property
    def kind(self) -> str:
        return self._heap.kind.name

    @property
    def lane(self) -> Lane:
        """The stream and context that order its allocation and release."""
        return self._heap.lane

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return checked_shape(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def capacity(self) -> int:
        """The number of elements that fit without a new allocation."""
        allocation = self._allocation
        return allocation.memory.size // self.dtype.itemsize if allocation else 0

    @property
    def ptr(self) -> int:
        """The address of the first element, or 0 while it holds no memory."""
        return _address(self._allocation)

    def resize(self, shape: Shape) -> None:
        """Change the shape and keep the leading elements.

        Growing past `capacity` moves the buffer to new memory, and leaves earlier views on the old.
        """
        extents = checked_shape(shape)
        if prod(extents) > self.capacity:
            old, nbytes = self._allocation, self.nbytes
            with current(self.lane.context):
                larger = self._heap.allocate(extents, self._dtype)
                try:
                    transfer.copy_bytes(_address(old), larger.ptr, nbytes, self.lane.stream)
                finally:
                    if self.kind == "cpu":
                        self.lane.stream.sync()
            self._allocation = larger._allocation
        self._shape = extents

    def reshape(self, shape: Shape) -> None:
        """Give the same elements another shape, or an empty buffer its first."""
        if self.size not in (0, prod(checked_shape(shape))):
            raise ValueError(f"cannot reshape {self.size} elements to {shape}: use resize")
        self.resize(shape)

    def close(self) -> None:
        """Let go of the memory, which leaves the buffer empty."""
        self._shape = 0
        self._allocation = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be copied or pickled: use BufferManager.copy_from")

    def __enter__(self) -> "Buffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.home_device(self._heap.kind, self.lane)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        device = dlpack.pick_device(self._heap.kind, self.lane, stream, dl_device)
        allocation, shape = self._allocation, self.shape
        if device == dlpack.HOST:
            if self.kind != "cpu":
                self.lane.synchronize()
        elif allocation and (consumer := dlpack.other_stream(stream, self.lane)):
            consumer.wait_for(self.lane)
            if not hasattr(allocation, "guard"):
                allocation.guard = _OtherStreamsGuard(allocation.memory, self.lane)
        view = dlpack.lend(_address(allocation), shape, self.dtype, allocation, device, self.lane)
        return view.__dlpack__(max_version=max_version, copy=copy)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(np.from_dlpack(self, device="cpu"), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Buffer {self.kind} {self.dtype} {self.shape}>"


def _address(allocation: Allocation | None) -> int:
    return int(allocation.memory.handle) if allocation else 0
