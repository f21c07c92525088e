"""`process_usage`: what a process has on the GPUs right now."""

import _thread
import math
import os
import time

from gpumemd.watching.asker import Asker
from gpumemd.watching.messages import AskUsage, ProcessUsage

_PATIENCE_SECONDS = 5.0
_RETRY_SECONDS = 30.0

_asker: Asker | None = None
_retry_at = math.inf
# Reentrant, as a signal handler may ask too. By PID, as a forked child may find it held.
_start_locks: dict[int, _thread.RLock] = {}


def _usable_asker() -> Asker:
    global _asker, _retry_at
    with _start_locks.setdefault(os.getpid(), _thread.RLock()):
        if not (_asker and _asker.is_usable) or (time.monotonic() > _retry_at and not _asker.is_stalled):
            _asker, _retry_at = Asker(), math.inf
        return _asker


def process_usage(pid: int | None = None) -> ProcessUsage:
    """The GPU memory and utilization of `pid`, by default this process. It never raises for want of a GPU.

    The first call starts a small process for NVML, which sleeps between calls and ends with this one.
    """
    global _retry_at
    own_pid, now = os.getpid(), time.monotonic()
    pid = own_pid if pid is None else pid
    if pid != own_pid and not os.path.isdir(f"/proc/{pid:d}"):
        return ProcessUsage(pid, note=f"there is no process with PID {pid}")
    try:
        asker = _usable_asker()
    except OSError as error:
        return ProcessUsage(pid, note=f"the sampler cannot be started: {error.strerror}")
    usage: ProcessUsage = asker.ask(AskUsage(pid), _PATIENCE_SECONDS) or ProcessUsage(
        pid, note="NVML hung or crashed"
    )
    _retry_at = min(_retry_at, now + _RETRY_SECONDS) if usage.note else math.inf
    return usage
