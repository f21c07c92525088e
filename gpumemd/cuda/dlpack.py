"""Views without a copy: of our memory for other libraries, and of theirs for us."""

from dataclasses import replace
from math import prod
from typing import Any, Protocol

import numpy as np

from gpumemd.cuda.layout import is_contiguous
from gpumemd.cuda.resources import Kind
from gpumemd.cuda.streams import LEGACY_STREAM, Lane
from gpumemd.cuda.toolkit import core, current

DL_CPU, DL_CUDA, DL_CUDA_HOST = 1, 2, 3
HOST = (DL_CPU, 0)
UNORDERED = -1


class Array(Protocol):
    """Anything that speaks DLPack, such as a Buffer or an array of NumPy, PyTorch or CuPy."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


class _Loan(core.MemoryResource):  # type: ignore[misc]
    """Keeps the owner of memory alive for a view, and presents it as plain GPU or plain host memory.

    Left to itself, cuda-core would export pinned and managed memory as such, which PyTorch refuses.
    """

    is_device_accessible = is_host_accessible = is_managed = False
    device_id = -1

    def __init__(self, owner: object, device: tuple[int, int]) -> None:
        self.owner = owner
        self.is_host_accessible = device == HOST
        self.is_device_accessible = device != HOST
        self.device_id = device[1]

    def deallocate(self, ptr: int, size: int, *, stream: core.Stream | None = None) -> None:
        self.owner = None


def home_device(kind: Kind, lane: Lane) -> tuple[int, int]:
    return (DL_CUDA, lane.device.device_id) if kind.on_gpu else HOST


def pick_device(
    kind: Kind, lane: Lane, consumer: int | None, wanted: tuple[int, int] | None
) -> tuple[int, int]:
    """Return the device for a view. Managed memory has two: NumPy names no stream, and GPU libraries do."""
    if kind.on_host and (wanted == HOST or (wanted is None and consumer is None)):
        return HOST
    if wanted not in (None, home_device(kind, lane)):
        raise BufferError(f"a {kind.name} buffer cannot be viewed on DLPack device {wanted}: copy it")
    return home_device(kind, lane)


def other_stream(consumer: int | None, lane: Lane) -> Lane | None:
    """Return the consumer's stream if it has to be ordered after `lane`."""
    handle = consumer or LEGACY_STREAM
    if handle in (UNORDERED, int(lane.stream.handle)):
        return None
    return replace(lane, stream=core.Stream.from_handle(handle))


def lend(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    owner: object,
    device: tuple[int, int],
    lane: Lane,
) -> core.utils.StridedMemoryView:
    """Return a view that DLPack can export, and that keeps `owner` alive."""
    nbytes = prod(shape) * dtype.itemsize
    with current(lane.context):
        memory = core.Buffer.from_handle(address, nbytes, mr=_Loan(owner, device), stream=lane.stream)
    return core.utils.StridedMemoryView.from_buffer(memory, shape, dtype=dtype)


def borrow(array: Array, stream: core.Stream) -> core.utils.StridedMemoryView:
    """Return a view of a foreign array in which `stream` sees the work that its library has queued."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"expected a Buffer or an array that supports DLPack, not {type(array).__name__}")
    on_host = array.__dlpack_device__()[0] in (DL_CPU, DL_CUDA_HOST)
    view = core.utils.StridedMemoryView.from_dlpack(array, UNORDERED if on_host else int(stream.handle))
    if not is_contiguous(view.shape, view.strides):
        raise ValueError(f"the array is not C-contiguous: shape {view.shape}, strides {view.strides}")
    return view
