"""The entry point of every sampler process. It chooses between NVML and the simulator."""

import os
import signal
import socket
import sys
from typing import Any

import pynvml

from gpumemd.sampling.children.life import work_for
from gpumemd.simulator import SIMULATOR_VARIABLE
from gpumemd.simulator.procfs import procfs_of


def _work(line: socket.socket) -> None:
    api: Any = pynvml
    if directory := os.environ.get(SIMULATOR_VARIABLE):
        from gpumemd.simulator.nvml import SimulatedNvml

        api = SimulatedNvml(directory)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGSEGV])  # Which is how it plays a crash.
    if sys.argv[1] == "stream":
        from gpumemd.sampling.stream import stream

        stream(api, line)
    else:
        from gpumemd.watching.answerer import Answerer

        Answerer(api, procfs_of(directory), int(sys.argv[2])).serve(line)


if __name__ == "__main__":
    work_for(int(sys.argv[2]), _work, may_fork=sys.argv[1] == "answer")
