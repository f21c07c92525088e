"""Counted allocations of one kind of memory on one stream."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from gpumemd import counters
from gpumemd.cuda.buffer import Allocation, Buffer
from gpumemd.cuda.layout import Shape, checked_itemsize, checked_shape
from gpumemd.cuda.resources import Kind
from gpumemd.cuda.streams import Lane
from gpumemd.cuda.toolkit import core, current, gpu_uuid
from gpumemd.units import format_bytes

_BYTE = np.uint8
_itemsizes: dict[DTypeLike, int] = {}


class Heap:
    """Where the buffers of one kind and one manager get their memory."""

    def __init__(self, kind: Kind, lane: Lane) -> None:
        self.kind = kind
        self.lane = lane
        self._counter = counters.counter(kind.counted_as)
        self._stream = lane.stream
        # It is opened on first use, because some kinds create a pool that not every driver has.
        self._allocate: Callable[..., core.Buffer] | None = None

    def allocate(self, shape: Shape, dtype: DTypeLike = _BYTE) -> Buffer:
        """Allocate an uninitialized buffer with this element count or shape."""
        # cuda-core takes two microseconds, so every Python call shows. That is why the usual shapes are
        # handled in place, and why Buffer and Allocation have no __init__.
        if type(shape) is int and shape > 0:
            nbytes = shape
        elif type(shape) is tuple:
            nbytes = 1
            for extent in shape:
                if type(extent) is not int or extent <= 0:
                    return self._allocate_unusual(shape, dtype)
                nbytes *= extent
        else:
            return self._allocate_unusual(shape, dtype)
        if dtype is not _BYTE:
            try:
                nbytes *= _itemsizes[dtype]
            except KeyError:
                nbytes *= _itemsizes.setdefault(dtype, checked_itemsize(dtype))
        try:
            memory = (self._allocate or self._open())(nbytes, stream=self._stream)
        except (MemoryError, OverflowError) as error:
            self._report_oom(nbytes)
            raise MemoryError(f"out of {self.kind.name} memory: asked for {format_bytes(nbytes)}") from error
        allocation = Allocation()
        allocation.memory = memory
        self._counter.count_while_alive(allocation, nbytes)
        buffer = Buffer()
        buffer._heap = self
        buffer._shape = shape
        buffer._dtype = dtype
        buffer._allocation = allocation
        return buffer

    def close(self) -> None:
        if self.kind.trimmed_on_close and self._allocate:
            with current(self.lane.context):
                self.kind.resource_for(self._stream).trim(0)

    def _allocate_unusual(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        extents = checked_shape(shape)
        if all(extents):
            return self.allocate(extents, dtype)
        checked_itemsize(dtype)
        empty = Buffer()
        empty._heap, empty._shape, empty._dtype, empty._allocation = self, extents, dtype, None
        return empty

    def _open(self) -> Callable[..., core.Buffer]:
        with current(self.lane.context):
            self._allocate = self.kind.resource_for(self._stream).allocate
        return self._allocate

    def _report_oom(self, nbytes: int) -> None:
        if self.kind.on_gpu:
            from gpumemd.agent import report_oom

            report_oom(nbytes, gpu=gpu_uuid(self.lane.device))
