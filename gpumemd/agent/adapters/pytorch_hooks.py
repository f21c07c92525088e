"""What PyTorch calls in the job's own threads: at a failed allocation, and before it resets its peaks."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from gpumemd.agent.adapters import pytorch
from gpumemd.agent.adapters.pytorch_graphs import graph_pools
from gpumemd.agent.failures import Failure
from gpumemd.agent.imports import is_loaded
from gpumemd.protocol import LARGEST_SIZE


class PytorchHooks:
    def __init__(self) -> None:
        self.on_failure: Callable[[Failure], None] = lambda failure: None
        self.on_cuda_start: Callable[[], None] = lambda: None
        self.attached = self._queued = False

    def attach_when_cuda_starts(self) -> None:
        """Attaching an observer would start CUDA, so that is queued until the job does."""
        if self._queued or not is_loaded("torch.cuda"):
            return
        self._queued = True
        cuda = sys.modules["torch.cuda"]
        # This thread is running the queue, and holds the lock that joining it takes.
        if getattr(getattr(cuda, "_tls", None), "is_initializing", False):
            self._attach()
        else:
            cuda._lazy_call(self._attach)

    def _attach(self) -> None:
        self.attached = True
        for attach in (self._attach_observer, _keep_peaks_at_reset, graph_pools.has_graphs):
            with contextlib.suppress(Exception):  # The async back end has no observers.
                attach(sys.modules["torch"])
        with contextlib.suppress(Exception):
            self.on_cuda_start()

    def _attach_observer(self, torch: Any) -> None:
        # Before 2.1 observers are called with the allocator's lock held, so any reading would deadlock.
        if not re.match(r"1\.|2\.0\b", str(getattr(torch, "__version__", ""))):
            torch._C._cuda_attach_out_of_memory_observer(self._observe)

    def _observe(self, device: int, requested: int, allowed: int, free: int) -> None:
        torch, failure = sys.modules["torch"], Failure()
        failure.framework, failure.device, failure.free_bytes = pytorch.NAME, device, free
        failure.requested_bytes = min(requested, LARGEST_SIZE)
        with contextlib.suppress(Exception):
            failure.gpu, failure.allocator = pytorch.uuid(torch, device), pytorch.allocator(torch)
            if allowed < torch.cuda.get_device_properties(device).total_memory:
                failure.limit_bytes = allowed
            failure.pool = pool = pytorch.read_device(torch, device, has_failed=True)
            failure.live_bytes = pool.used_bytes - (pool.graph_bytes or 0)
        with contextlib.suppress(Exception):
            self.on_failure(failure)


def _keep_peaks_at_reset(torch: Any) -> None:
    """The agent's one patch. Trainers reset the peaks between two readings, which would lose them."""
    reset = torch._C._cuda_resetPeakMemoryStats

    @functools.wraps(reset)
    def keep_and_reset(device: int) -> Any:
        with contextlib.suppress(Exception):
            pytorch.keep_peaks(torch, device)
        return reset(device)

    torch._C._cuda_resetPeakMemoryStats = keep_and_reset


hooks = PytorchHooks()
