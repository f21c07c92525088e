"""The way in to cuda-core, and to the driver for the few calls that cuda-core lacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cuda.bindings.driver as driver  # type: ignore[import-untyped, import-not-found, unused-ignore]
import cuda.core as core  # type: ignore[import-untyped, import-not-found, unused-ignore]

__all__ = ["call", "context_of", "core", "current", "driver", "find_device", "gpu_uuid", "keep_freed_memory"]


def call(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    """Call a driver function and return its result, or raise what cuda-core would."""
    status, *results = function(*args)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise core.CUDAOutOfMemoryError(f"{function.__name__}: {status.name}")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise core.CUDAError(f"{function.__name__}: {status.name}")
    return results[0] if results else None


def find_device(device: core.Device | int | None) -> core.Device:
    """Return the GPU with this CUDA ordinal, or the current one for None. It creates no context."""
    try:
        return core.Device(device)
    except (RuntimeError, core.CUDAError) as error:
        raise RuntimeError(f"gpumemd.cuda needs an NVIDIA driver and a visible GPU: {error}") from error


def gpu_uuid(device: core.Device) -> str:
    """Return the UUID as NVML spells it."""
    return f"GPU-{device.uuid}"


def context_of(stream: core.Stream) -> int:
    """Return a handle to keep: cuda-core gives out none once Python is exiting, when buffers are freed."""
    return int(stream.context.handle)


@contextmanager
def current(context: int) -> Iterator[None]:
    """Make `context` current for a while: the calling thread may have none, or that of another GPU."""
    previous = call(driver.cuCtxGetCurrent)
    # Unlike a push and a pop, the second call is right even if Ctrl-C kept the first from being made.
    try:
        call(driver.cuCtxSetCurrent, context)
        yield
    finally:
        driver.cuCtxSetCurrent(previous)


def keep_freed_memory(pool: core.MemoryResource) -> core.MemoryResource:
    """Stop `pool` from returning its unused memory at every synchronization."""
    pool.attributes.release_threshold = 2**64 - 1
    return pool
