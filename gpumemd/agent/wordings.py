"""How the frameworks word a failed GPU allocation."""

import math
import re
from typing import NamedTuple

from gpumemd.protocol import LARGEST_SIZE
from gpumemd.quantities import parse_size

# These quote the wordings below, but the memory is the host's, a TPU's or another process's.
_NOT_THIS_JOBS_GPU = (
    r"DefaultCPUAllocator|device:CPU:\d+ by allocator|by allocator (?:cpu|mklcpu|\w*host)|[Mm]emory space hbm"
    r"|RESOURCE_EXHAUSTED: Out of memory allocating \d+ bytes|pin memory thread|DataLoader worker process"
    r"|cu(?:da)?(?:Mem)?Host(?:Alloc|Register)|cudaMallocHost|cuMemAllocHost|pinned_host|pinned\w*_memory_resource"
    r"|HOST_ALLOCATION_FAILED|(?:MPS backend|XPU|HIP|NPU) out of memory|out of (?:cpu|pinned\w*) memory"
)
# A wording, the framework that it belongs to, and whether the request went past the framework's pool.
_WORDINGS = (
    (r"CUDA out of memory|would exceed allowed memory", "pytorch", False),
    # On a MIG instance PyTorch fails while it writes the message above.
    (r"(?s)NVML_SUCCESS == r INTERNAL ASSERT FAILED.{0,300}CUDACachingAllocator", "pytorch", False),
    (
        r"OOM when allocating|failed to allocate memory\s+\[(?:Op:|\[)|Dst tensor is not initialized",
        "tensorflow",
        False,
    ),
    (r"Out of memory allocating [\d,]+ bytes \(allocated so far", "cupy", False),
    (r"std::bad_alloc: (?:out_of_memory|CUDA error.*out of memory)|Maximum pool size exceeded", "rmm", False),
    (r"^out of gpu memory: asked for", "gpumemd", False),
    (
        r"Out of memory while trying to allocate|Failed to allocate request for [\d.]+\w*B"
        r"|(?:RESOURCE_EXHAUSTED|Resource exhausted): (?:Out of memory|Failed to allocate [\d.]+)"
        r"(?!.*CUDA_ERROR)",
        "jax",
        False,
    ),
    (
        r"CUDA(?: driver| runtime)? (?:error|failure):? (?:\(?2\)?:? ?:? )?'?out of memory"
        r"|Cuda failure.{0,6}out of memory"
        r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|\[CUDA\]: out of memory"
        r"|cuda runtime error \(2\)"
        r"|(?:cuMemAlloc|cudaMalloc|cuCtxCreate|cuDevicePrimaryCtxRetain)\w* failed: out of memory"
        r"|CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CU(?:FFT_ALLOC|RAND_STATUS_ALLOCATION)_FAILED"
        r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED|Failed to CUDA (?:calloc|malloc|alloc)"
        r"|CUDA runtime implicit initialization on GPU:\d+ failed. Status: out of memory"
        r"|cudaGetDeviceCount.{0,200}Error 2: out of memory",
        None,
        True,
    ),
)
_PACKAGES = {"torch": "pytorch", "jaxlib": "jax", "cupy_backends": "cupy"} | {
    name: name for name in ("jax", "cupy", "tensorflow", "rmm", "numba", "pycuda")
}
_SIZE = r"(\d[\d.,]{0,30} ?(?:[KMGT]iB|B\b|(?= ?bytes)))"
_REQUEST = rf"(?:Requested\s*:|allocate|allocating|request for|asked for|calloc(?: async)?)\s+{_SIZE}"
_EXACT_REQUEST = r"\((\d+) ?(?:B|bytes)\)"
_FREE = rf"{_SIZE}(?: is)? free|Free \(according to CUDA\)\s*:\s*{_SIZE}"
_LIMIT = rf"limit set to: {_SIZE}|{_SIZE} allowed|memory fraction\)\s*:\s*{_SIZE}"
_LIVE = rf"Currently allocated\s*:\s*{_SIZE}"
_ORDINAL = r"(?:device(?: ordinal)?|GPU)[ :_](\d+)"
_TENSOR = r"shape\[([\d,]+)\] and type (\w+)"
_ITEM_BYTES = {
    "float": 4,
    "double": 8,
    "half": 2,
    "bfloat16": 2,
    "int32": 4,
    "int64": 8,
    "uint8": 1,
    "bool": 1,
}


class Wording(NamedTuple):
    framework: str | None
    outside_pool: bool
    ordinal: int | None
    requested_bytes: int | None
    free_bytes: int | None
    limit_bytes: int | None
    live_bytes: int | None


def recognise(error: BaseException) -> Wording | None:
    """What this one error says of a failed GPU allocation, if it is one."""
    text = str(error)
    if re.search(_NOT_THIS_JOBS_GPU, text):
        return None
    package = type(error).__module__.partition(".")[0]
    found = next((each[1:] for each in _WORDINGS if re.search(each[0], text)), None)
    if not found and type(error).__name__ == "OutOfMemoryError" and package in ("torch", "cupy"):
        found = _PACKAGES[package], False
    if not found:
        return None
    framework, outside_pool = found
    if framework is None or package == "tensorflow":  # It shares XLA, and so some wordings, with JAX.
        framework = _PACKAGES.get(package) or _framework_that_raised(error, text)
    ordinal = re.search(_ORDINAL, text)
    requested = _size(_EXACT_REQUEST, text) or _size(_REQUEST, text) or _tensor_bytes(text)
    limit = _size(_LIMIT, text)
    return Wording(
        framework,
        outside_pool,
        int(ordinal[1]) if ordinal else None,
        requested,
        _size(_FREE, text),
        None if limit == LARGEST_SIZE else limit,  # As PyTorch says that there is none.
        _size(_LIVE, text),
    )


def _framework_that_raised(error: BaseException, text: str) -> str | None:
    framework = "pytorch" if re.search(r"CUDA (?:driver )?error: (?:out of|CU)|cuDNN error:", text) else None
    entry = error.__traceback__
    while entry:
        framework = _PACKAGES.get(str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0], framework)
        entry = entry.tb_next
    return framework


def _size(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    try:
        return min(parse_size(match[match.lastindex or 0].replace(",", "")), LARGEST_SIZE) if match else None
    except ValueError:
        return None


def _tensor_bytes(text: str) -> int | None:
    match = re.search(_TENSOR, text)
    if not match or match[2] not in _ITEM_BYTES:
        return None
    return min(math.prod(map(int, re.findall(r"\d+", match[1]))) * _ITEM_BYTES[match[2]], LARGEST_SIZE)
