"""Which errors are failed GPU allocations, in the frameworks' own words."""

import pytest

from gpumemd.agent.failures import fatal_failure
from gpumemd.agent.wordings import recognise
from gpumemd.units import GIB, MIB

TORCH, CUPY = "torch.OutOfMemoryError", "cupy.cuda.memory.OutOfMemoryError"
TF = "tensorflow.python.framework.errors_impl.ResourceExhaustedError"
JAX, RUNTIME = "jax.errors.JaxRuntimeError", "builtins.RuntimeError"
TENSOR = "OOM when allocating tensor with shape[256,1024] and type float on /job:localhost/replica:0/task:0/"

# The type, the text, the framework and the requested bytes.
IN_A_POOL = [
    (TORCH, "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total", "pytorch", 1.5 * GIB),
    (TORCH, "CUDA out of memory. Tried to allocate more than 1EB memory.", "pytorch", None),
    (
        TORCH,
        "Allocation on device 0 would exceed allowed memory.\nRequested   : 2.00 MiB",
        "pytorch",
        2 * MIB,
    ),
    (TORCH, "Allocation on device ", "pytorch", None),
    (RUNTIME, "CUDA out of memory. Tried to allocate 512 bytes (GPU 0; 7.79 GiB total", "pytorch", 512),
    (
        RUNTIME,
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp"',
        "pytorch",
        None,
    ),
    (CUPY, "Out of memory allocating 1,024 bytes (allocated so far: 0 bytes).", "cupy", 1024),
    (
        "builtins.ValueError",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64 bytes.",
        "jax",
        64,
    ),
    (JAX, "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.00TiB.", "jax", 1024 * GIB),
    (
        JAX,
        "RESOURCE_EXHAUSTED: Failed to allocate request for 1.14GiB (1224736768B) on device",
        "jax",
        1224736768,
    ),
    (TF, TENSOR + "device:GPU:0 by allocator GPU_0_bfc [Op:Add]", "tensorflow", MIB),
    (
        TF,
        "{{function_node __wrapped__Mul_device_/device:GPU:0}} failed to allocate memory [Op:Mul]",
        "tensorflow",
        None,
    ),
    (TF, "Out of memory while trying to allocate 64 bytes.", "tensorflow", 64),
    (
        "builtins.MemoryError",
        "std::bad_alloc: out_of_memory: RMM failure at: Maximum pool size exceeded",
        "rmm",
        None,
    ),
    ("builtins.MemoryError", "out of gpu memory: asked for 1.0 GiB", "gpumemd", GIB),
]
OUTSIDE_POOLS = [
    (
        "torch.AcceleratorError",
        "CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'",
        "pytorch",
    ),
    (RUNTIME, "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", "pytorch"),
    (RUNTIME, "CUDA driver error: out of memory", "pytorch"),
    (RUNTIME, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "pytorch"),
    (RUNTIME, "cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "pytorch"),
    (RUNTIME, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "pytorch"),
    (RUNTIME, "cuFFT error: CUFFT_ALLOC_FAILED", None),
    (RUNTIME, "Triton Error [CUDA]: out of memory", None),
    (RUNTIME, "Unexpected error from cudaGetDeviceCount(). Did you run some? Error 2: out of memory", None),
    (
        "torch.distributed.DistBackendError",
        "NCCL error\nLast error:\nCuda failure 2 'out of memory'",
        "pytorch",
    ),
    ("torch.distributed.DistBackendError", "Last error:\nFailed to CUDA calloc 10485760 bytes", "pytorch"),
    (
        JAX,
        "RESOURCE_EXHAUSTED: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "jax",
    ),
    ("cupy_backends.cuda.api.runtime.CUDARuntimeError", "cudaErrorMemoryAllocation: out of memory", "cupy"),
    ("numba.cuda.CudaAPIError", "[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY", "numba"),
    ("pycuda._driver.MemoryError", "cuMemAlloc failed: out of memory", "pycuda"),
]
OTHERS = [
    ("builtins.MemoryError", ""),
    ("builtins.MemoryError", "std::bad_alloc"),
    ("numpy._ArrayMemoryError", "Unable to allocate 7.28 TiB for an array with shape (1000000000000,)"),
    (RUNTIME, "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000 bytes."),
    (RUNTIME, "Caught RuntimeError in pin memory thread for device 0.\nCUDA error: out of memory"),
    (RUNTIME, "CUDA error: an illegal memory access was encountered"),
    (RUNTIME, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"),
    (RUNTIME, "out of resource: shared memory, Required: 131072, Hardware limit: 101376"),
    (TORCH, "HIP out of memory. Tried to allocate 2.00 MiB."),
    (JAX, "RESOURCE_EXHAUSTED: Out of memory allocating 1099511627776 bytes."),
    (JAX, "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 131072, available: 101376"),
    (TF, TENSOR + "device:CPU:0 by allocator cpu"),
    (TF, "checkpoint.tmp; No space left on device"),
    ("grpc.RpcError", "RESOURCE_EXHAUSTED: Received message larger than max"),
    ("torch.multiprocessing.spawn.ProcessRaisedException", "Process 0 terminated: CUDA out of memory."),
]


def error(kind, text):
    module, _, name = kind.rpartition(".")
    return type(name, (Exception,), {"__module__": module})(text)


@pytest.mark.parametrize(("kind", "text", "framework", "requested"), IN_A_POOL)
def test_a_pools_failure(kind, text, framework, requested):
    found = recognise(error(kind, text))
    assert (found.framework, found.requested_bytes, found.outside_pool) == (framework, requested, False)


@pytest.mark.parametrize(("kind", "text", "framework"), OUTSIDE_POOLS)
def test_a_failure_outside_pools(kind, text, framework):
    found = recognise(error(kind, text))
    assert (found.framework, found.outside_pool) == (framework, True)


@pytest.mark.parametrize(("kind", "text"), OTHERS)
def test_no_failure_of_this_jobs_gpu(kind, text):
    assert fatal_failure(error(kind, text)) is None


ASYNC = """Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 2.00 GiB
Device limit            : 139.80 GiB
Free (according to CUDA): 9 bytes
PyTorch limit (set by user-supplied memory fraction)
                        """


@pytest.mark.parametrize(
    ("text", "ordinal", "free", "limit"),
    [
        (
            "CUDA out of memory. GPU 3 has 79.10 GiB of which 2.00 MiB is free. 4.00 GiB allowed;",
            3,
            2 * MIB,
            4 * GIB,
        ),
        (
            "Allocation on device 1 would exceed allowed memory.\nFree (according to CUDA): 9 bytes",
            1,
            9,
            None,
        ),
        (f"{ASYNC}: 3.00 GiB", 0, 9, 3 * GIB),
        (f"{ASYNC}: 17179869184.00 GiB", 0, 9, None),
        (
            "Out of memory allocating 512 bytes (allocated so far: 0 bytes, limit set to: 1,024 bytes).",
            None,
            None,
            1024,
        ),
    ],
)
def test_the_figures_in_a_message(text, ordinal, free, limit):
    found = recognise(RuntimeError(text))
    assert (found.ordinal, found.free_bytes, found.limit_bytes) == (ordinal, free, limit)
