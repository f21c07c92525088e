"""Real CUDA processes, with nothing but the driver."""

import contextlib
import ctypes
import functools
import multiprocessing
import random
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from gpumemd.units import MIB

_SPINNING_KERNEL = b""".version 6.0
.target sm_50
.address_size 64
.entry spin() {
    .reg .u64 end, now;
    .reg .pred is_early;
    mov.u64 end, %globaltimer;
    add.u64 end, end, 10000000;
  again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 is_early, now, end;
    @is_early bra again;
}"""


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

    @functools.cached_property
    def _kernel(self) -> ctypes.c_void_p:
        module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), _SPINNING_KERNEL)
        self.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
        return kernel

    def work(self) -> None:
        """Keep one thread of the GPU busy for 10 ms."""
        self.call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        self.call("cuCtxSynchronize")


def cuda_is_present() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _work(line: Connection, restless: bool, busy: bool) -> None:
    context = Context()
    held = context.allocate(2 * MIB)
    line.send(None)
    while busy and not line.poll(0.01):
        context.work()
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
def workers(count: int, restless: bool = False, busy: bool = False) -> Iterator[dict[int, Connection]]:
    """Lines by PID, which take (delay, size, seconds) for a spike. Restless ones resize once a second.

    With `busy`, the first runs kernels.
    """
    spawn = multiprocessing.get_context("spawn")
    processes, lines = [], {}
    try:
        for number in range(count):
            ours, theirs = spawn.Pipe()
            processes.append(spawn.Process(target=_work, args=(theirs, restless, busy and not number)))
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
