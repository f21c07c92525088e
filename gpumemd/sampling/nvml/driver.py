"""The way into NVML: starting it, and telling a value that is missing from a GPU that is."""

import contextlib
import resource
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from gpumemd.sampling.nvml.bindings import Bindings
from gpumemd.sampling.readings import DriverFailed

T = TypeVar("T")

# Starting NVML maps memory in proportion to this limit: tens of GiB near 2^30.
_MOST_OPEN_FILES = 8192

_NOT_OFFERED = {
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
}
_GPU_GONE = {
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
}

GpuError: type[Exception] = pynvml.NVMLError


class DriverError(Exception):
    def __init__(self, failure: DriverFailed) -> None:
        super().__init__(failure.reason)
        self.failure = failure


def optional(call: Callable[..., T], *args: object) -> T | None:
    """The call's result, or None if it fails for any reason short of losing the GPU."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value in _GPU_GONE:
            raise
    except (UnicodeDecodeError, pynvml.NVMLLibraryMismatchError):
        pass
    return None


def if_offered(call: Callable[..., T], *args: object) -> T | None:
    """The call's result, or None if this GPU or driver does not offer it. Other failures are the GPU's."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_OFFERED:
            raise
    return None


def has_function(api: Any, name: str) -> bool:
    return if_offered(api._nvmlGetFunctionPointer, name) is not None


def is_forbidden(error: Exception) -> bool:
    """NVML counts GPUs that a cgroup or a file's mode keeps from us, as Slurm does with other jobs' GPUs."""
    return bool(getattr(error, "value", None) == pynvml.NVML_ERROR_NO_PERMISSION)


class Driver:
    """A started NVML. `api` is pynvml, or the simulator that stands in for it."""

    def __init__(self, api: Any) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, _MOST_OPEN_FILES), hard))
        self.api: Any = Bindings(api)
        try:
            self.api.nvmlInit()
            self.gpu_count: int = self.api.nvmlDeviceGetCount()
            self.version: str | None = optional(self.api.nvmlSystemGetDriverVersion)
        except pynvml.NVMLError as error:
            raise DriverError(DriverFailed(str(error), error.value == pynvml.NVML_ERROR_UNKNOWN)) from error
        except pynvml.NVMLLibraryMismatchError as error:
            raise DriverError(DriverFailed(str(error))) from error

    def has_changed(self) -> bool:
        """Whether GPUs came or went since the start."""
        try:
            return bool(self.api.nvmlDeviceGetCount() != self.gpu_count)
        except pynvml.NVMLError:
            return True

    def close(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            self.api.nvmlShutdown()
