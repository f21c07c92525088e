"""Failed allocations, and how to recognise one in the error that ends a job."""

import re
import sys
from typing import NamedTuple

from gpumemd.agent import libcuda
from gpumemd.quantities import parse_size

_REQUEST = re.compile(r"(?:Requested\s*:|allocate|allocating)\s+([\d.,]+ ?(?:[KMGT]iB|B|(?=bytes)))")
_ORDINAL = re.compile(r"(?:device|GPU) (\d+)")


class Failure(NamedTuple):
    requested_bytes: int | None
    gpu: object
    limit_bytes: int | None = None


def fatal_failure(pytorch_is_observed: bool) -> Failure | None:
    """Python keeps an uncaught error in `sys.last_value`, so the job's hooks need no wrapping."""
    error: BaseException | None = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for _ in range(20):
        if error is None:
            break
        package, text = type(error).__module__.partition(".")[0], str(error)
        if package == "torch" and pytorch_is_observed:
            break
        if (package in ("torch", "cupy") and type(error).__name__ == "OutOfMemoryError") or (
            package in ("jax", "jaxlib") and "RESOURCE_EXHAUSTED" in text and "memory" in text
        ):
            request = _REQUEST.search(text)
            return Failure(parse_size(request[1].replace(",", "")) if request else None, _gpu_in(text))
        error = error.__cause__ or error.__context__
    return None


def _gpu_in(text: str) -> str | None:
    cuda = libcuda.started()
    if not cuda:
        return None
    named = _ORDINAL.search(text)
    devices = [int(named[1])] if named else cuda.devices_in_use()
    return cuda.uuid(devices[0]) if len(devices) == 1 else None
