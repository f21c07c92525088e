"""Real CUDA processes, with nothing but the driver."""

import contextlib
import ctypes
import multiprocessing
import random
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from gpumemd.units import MIB


class Context:
    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *args: object) -> None:
        if status := getattr(self._cuda, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def allocate(self, size: int) -> ctypes.c_void_p:
        pointer = ctypes.c_void_p()
        self.call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
        return pointer

    def free(self, pointer: ctypes.c_void_p) -> None:
        self.call("cuMemFree_v2", pointer)

    def spike(self, size: int, seconds: float) -> None:
        pointer = self.allocate(size)
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:  # Sleeping would overshoot, and make the spike easier to see.
            pass
        self.free(pointer)


def cuda_is_present() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _work(line: Connection, restless: bool) -> None:
    context = Context()
    held = context.allocate(2 * MIB)
    line.send(None)
    with contextlib.suppress(EOFError):
        while True:
            if line.poll(random.uniform(0.5, 1.5) if restless else None):
                delay, size, seconds = line.recv()
                time.sleep(delay)
                context.spike(size, seconds)
                line.send(None)
            else:
                context.free(held)
                held = context.allocate(random.randint(1, 64) * 2 * MIB)


@contextlib.contextmanager
def workers(count: int, restless: bool = False) -> Iterator[dict[int, Connection]]:
    """Lines by PID, which take (delay, size, seconds) for a spike. Restless ones resize once a second."""
    spawn = multiprocessing.get_context("spawn")
    processes, lines = [], {}
    try:
        for _ in range(count):
            ours, theirs = spawn.Pipe()
            processes.append(spawn.Process(target=_work, args=(theirs, restless)))
            processes[-1].start()
            theirs.close()
            lines[processes[-1].pid] = ours
        for line in lines.values():
            line.recv()
        yield lines
    finally:
        for line in lines.values():
            line.close()
        for process in processes:
            process.join()
