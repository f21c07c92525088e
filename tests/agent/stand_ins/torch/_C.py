observers = []
_cuda_attach_out_of_memory_observer = observers.append
sizes = {name: {"current": 0, "peak": 0} for name in ("reserved_bytes", "allocated_bytes")}


def _cuda_resetPeakMemoryStats(device):
    for size in sizes.values():
        size["peak"] = size["current"]
