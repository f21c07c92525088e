"""`process_usage`: what a process has on the GPUs right now."""

import os
import time

from gpumemd.sampling.helper import Helper
from gpumemd.sampling.peaks import ProcessUsage

_RETRY_SECONDS = 30.0

_helper: Helper | None = None
_started = (0, 0.0)  # In which process, and when.
_troubled = False


def process_usage(pid: int | None = None) -> ProcessUsage:
    """The GPU memory and utilization of `pid`, by default this process. It never raises for want of a GPU.

    The first call starts a small process for NVML, which sleeps between calls and ends with this one.
    """
    global _helper, _started, _troubled
    own_pid, now = os.getpid(), time.monotonic()
    pid = own_pid if pid is None else pid
    if pid != own_pid and not os.path.isdir(f"/proc/{pid:d}"):
        return ProcessUsage(pid, note=f"there is no process with PID {pid}")
    if not _helper or _started[0] != own_pid or (_troubled and now - _started[1] > _RETRY_SECONDS):
        _helper, _started = Helper("gpumemd.sampling.prober"), (own_pid, now)
    usage: ProcessUsage = _helper.ask(pid) or ProcessUsage(pid, note="the sampler hung or crashed")
    _troubled = usage.note is not None
    return usage
