"""A typed, shaped block of memory."""

import threading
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

_sharing = threading.RLock()


class SharedMemory:
    """Memory that a buffer shares with its views. It is freed, and uncounted, with the last of them."""

    def __init__(self, memory: core.Buffer, heap: "Heap") -> None:
        self._memory, self._heap = memory, heap
        self.handle, self.size = memory.handle, memory.size
        self.seen_by_other_streams = False

    def __del__(self) -> None:
        self._heap.counter.deallocate(self.size)
        if self.seen_by_other_streams:
            # They may still have work queued on it. They may also be destroyed, so cannot be asked.
            self._heap.lane.synchronize_gpu()


class Buffer:
    """C-contiguous elements of one dtype, from a `BufferManager`. They start out uninitialized.

    The memory is freed once the buffer is closed or dropped and no view of it is left.
    """

    __slots__ = ("_counted", "_dtype", "_heap", "_memory", "_shape")

    _memory: core.Buffer | SharedMemory | None
    _counted: int  # The bytes that it must uncount itself: none once its memory is shared.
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
        return 0 if self._memory is None else self._memory.size // self.dtype.itemsize

    @property
    def ptr(self) -> int:
        """The address of the first element, or 0 while it holds no memory."""
        return 0 if self._memory is None else int(self._memory.handle)

    def resize(self, shape: Shape) -> None:
        """Change the shape and keep the leading elements.

        Growing past `capacity` moves the buffer to new memory, and leaves earlier views on the old.
        """
        extents = checked_shape(shape)
        if prod(extents) > self.capacity:
            with current(self.lane.context):
                larger = self._heap.allocate(extents, self._dtype)
                transfer.copy_bytes(self.ptr, larger.ptr, self.nbytes, self.lane.stream)
                if self.kind == "cpu":
                    self.lane.stream.sync()
            self._memory, larger._memory = larger._memory, self._memory
            self._counted, larger._counted = larger._counted, self._counted
        self._shape = extents

    def reshape(self, shape: Shape) -> None:
        """Give the same elements another shape, or an empty buffer its first."""
        if self.size not in (0, prod(checked_shape(shape))):
            raise ValueError(f"cannot reshape {self.size} elements to {shape}: use resize")
        self.resize(shape)

    def close(self) -> None:
        """Let go of the memory, which leaves the buffer empty."""
        counted = self._counted
        self._shape = self._counted = 0
        self._memory = None
        if counted:
            self._heap.counter.deallocate(counted)

    def __del__(self) -> None:
        if self._counted:
            self._heap.counter.deallocate(self._counted)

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
        shared = self._share()
        if device == dlpack.HOST:
            if self.kind != "cpu":
                self.lane.synchronize()
        elif shared and (consumer := dlpack.other_stream(stream, self.lane)):
            consumer.wait_for(self.lane)
            shared.seen_by_other_streams = True
        view = dlpack.lend(self.ptr, self.shape, self.dtype, shared, device, self.lane)
        return view.__dlpack__(max_version=max_version, copy=copy)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(np.from_dlpack(self, device="cpu"), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Buffer {self.kind} {self.dtype} {self.shape}>"

    def _share(self) -> SharedMemory | None:
        with _sharing:
            memory, counted, self._counted = self._memory, self._counted, 0
            if counted:
                self._memory = SharedMemory(memory, self._heap)
            return self._memory
