import _thread
import sys
import types

from torch import _C

_initialization_lock, _allocator_lock = _thread.allocate_lock(), _thread.allocate_lock()
_tls = types.SimpleNamespace(is_initializing=False)
_queued_calls, segments, snapshots = [], [], []
started, backend = False, "native"


class CUDAGraph:
    pass


class graph:
    default_capture_stream = None


def is_initialized():
    return started


def _lazy_call(call):
    with _initialization_lock:
        call() if started else _queued_calls.append(call)


def init():
    global started
    with _initialization_lock:
        _tls.is_initializing = True
        for call in _queued_calls:
            call()
        _tls.is_initializing, started = False, True


def device_count():
    return 1


def get_allocator_backend():
    return backend


def get_device_properties(device):
    return types.SimpleNamespace(uuid="00000000-0000-0000-0000-000000000000", total_memory=2**36)


def memory_stats_as_nested_dict(device):
    with _allocator_lock:
        return {name: {"all": dict(size)} for name, size in _C.sizes.items()}


def memory_snapshot():
    snapshots.append(segments)
    return segments


def reset_peak_memory_stats():
    _C._cuda_resetPeakMemoryStats(0)


def hold(reserved, used):
    """Start CUDA if need be, and set what the allocator holds."""
    if not started:
        init()
    for size, now in zip(_C.sizes.values(), (reserved, used), strict=True):
        size.update(current=now, peak=max(size["peak"], now))


def fail(mebibytes):
    torch = sys.modules["torch"]
    if torch.__version__.startswith("2.0."):
        _allocator_lock.acquire()
    for observer in _C.observers:
        observer(0, mebibytes << 20, 2**36, 77)
    if torch.__version__.startswith("2.0."):
        _allocator_lock.release()
    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {mebibytes}.00 MiB. GPU 0 has ...")
