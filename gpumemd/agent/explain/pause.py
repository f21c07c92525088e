"""Holding the job still for a look, and keeping such looks short and rare."""

import contextlib
import ctypes
import gc
import sys
import time
from collections.abc import Iterator

from gpumemd.agent.explain import stacks
from gpumemd.agent.explain.gradient_guard import GradientGuard
from gpumemd.agent.explain.stacks import Stack

LOOK_SECONDS = 0.2  # For searching. Summing up and letting go must fit into half a second with it.
_SWITCH_SECONDS = 0.3
_SHARE_OF_A_LOOP = 0.02
_DROPPING_GRADIENTS_SECONDS = 0.05

_libc = ctypes.CDLL(None)


def sleep(seconds: float) -> None:
    """Under gevent, `time.sleep` would run the job's other greenlets."""
    _libc.usleep(int(seconds * 1e6))


@contextlib.contextmanager
def job_paused() -> Iterator[None]:
    """Keeps the interpreter to this thread, and the garbage collector off.

    A job that ran on could not free the tensors that we are looking at, and might run out of memory for it.
    A collection that our objects set off would run the job's finalizers, for as long as its heap is large.
    """
    interval, collecting = sys.getswitchinterval(), gc.isenabled()
    if interval >= _SWITCH_SECONDS and not collecting:  # Another look is under way, and will restore both.
        yield
        return
    gc.disable()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        sleep(0.0002)  # Threads that already wait by the old interval get their turn now.
        guard, latest = GradientGuard(), time.monotonic() + _DROPPING_GRADIENTS_SECONDS
        while not guard.is_safe() and time.monotonic() < latest:
            sleep(0.001)
        yield
    finally:
        sys.setswitchinterval(interval + 1e-7)  # It is cut to whole microseconds, and would drift.
        if collecting:
            gc.enable()


class Look:
    """One look at the job, from the stack of interest. It holds frames, so it must not outlive the pause."""

    def __init__(self, stack: Stack, threads: list[Stack], unlikely_seconds: float = LOOK_SECONDS) -> None:
        self.stack, self.threads = stack, [stack, *threads]
        self.where = stacks.users_line(call.position for call in stack)
        self.deadline = time.monotonic() + LOOK_SECONDS
        self.unlikely_seconds = unlikely_seconds  # For places where tensors seldom are.
        self.live_at_failure: dict[int, int] = {}  # By device. Unwinding may have freed some since.
        self.for_growth = False  # Holders are then the containers, however small.

    @classmethod
    def at_present(cls) -> "Look":
        threads = stacks.thread_stacks()
        training = next((stack for stack in threads if stacks.phase_of(stack)), None)
        return cls(training or (threads[0] if threads else []), threads)


class FailureBudget:
    """After each explanation, the job gets fifty times as long to itself."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def allows(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        self._next = start + _SWITCH_SECONDS  # Other threads may fail meanwhile.
        try:
            yield
        finally:
            self._next = start + (time.monotonic() - start) / _SHARE_OF_A_LOOP
