"""Streams, whichever library made them."""

from dataclasses import dataclass, field
from typing import Protocol

from gpumemd.cuda.toolkit import call, context_of, core, current, driver, find_device

NULL_STREAM, LEGACY_STREAM, PER_THREAD_STREAM = 0, 1, 2


class ForeignStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


@dataclass(frozen=True)
class Lane:
    """A stream with its context. A default stream has none of its own, and is another stream on each GPU."""

    stream: core.Stream
    context: int
    device: core.Device = field(compare=False)

    def synchronize(self) -> None:
        with current(self.context):
            self.stream.sync()

    def synchronize_gpu(self) -> None:
        """Wait for every stream in this context."""
        with current(self.context):
            call(driver.cuCtxSynchronize)

    def wait_for(self, other: "Lane") -> None:
        """Make the work queued here from now on follow the work queued on `other` so far."""
        with current(other.context):
            reached = other.stream.record()
        with current(self.context):
            self.stream.wait(reached)


def adopt(stream: ForeignStream | int | None) -> core.Stream:
    """Return `stream` as a cuda-core stream that keeps it alive, or a new stream for None."""
    if stream is None:
        return _start_current_gpu().create_stream()
    if not isinstance(stream, int) and not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"a stream has __cuda_stream__ or is an integer handle, unlike {stream!r}")
    handle = stream if isinstance(stream, int) else int(stream.__cuda_stream__()[1])
    if handle in (NULL_STREAM, LEGACY_STREAM, PER_THREAD_STREAM):
        _start_current_gpu()
        return core.PER_THREAD_DEFAULT_STREAM if handle == PER_THREAD_STREAM else core.LEGACY_DEFAULT_STREAM
    if isinstance(stream, core.Stream):
        return stream
    borrowed = core.Stream.from_handle(handle)
    if isinstance(stream, int):
        return borrowed
    with current(context_of(borrowed)):
        return _start_current_gpu().create_stream(stream)


def _start_current_gpu() -> core.Device:
    device = find_device(None)
    device.set_current()
    return device
