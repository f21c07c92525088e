"""CUDA memory pools and typed buffers. This package needs the `cuda` extra."""

try:
    from gpumemd.cuda.buffer import Buffer
    from gpumemd.cuda.manager import BufferManager
    from gpumemd.cuda.pool import MemoryPool
except ImportError as error:
    raise ImportError(
        f"gpumemd.cuda needs the cuda extra: cuda-core, cuda-bindings and numpy ({error})"
    ) from error

__all__ = ["Buffer", "BufferManager", "MemoryPool"]
