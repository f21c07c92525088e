"""Starts the processes in which NVML lives.

NVML's calls can block, hang for good or crash, and a loaded library cannot follow a driver upgrade.
"""

import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Literal

from gpumemd.injection import PACKAGE_DIRECTORY

PROCESS_NAME = "gpumemd-sampler"
WITNESS_NAME = "signal-witness"
OWN_PROCESS_NAMES = (PROCESS_NAME, WITNESS_NAME)  # They belong to no job.

START_SECONDS = 20.0  # Without persistence mode, starting NVML wakes every GPU.

# A GPU has frozen after its monitor was killed in mid-call, so a child is asked first.
GRACE_SECONDS = 2.0

spawned: "weakref.WeakValueDictionary[int, subprocess.Popen[bytes]]" = weakref.WeakValueDictionary()
"""Our samplers by PID, since a new one takes a moment to set its name."""


def spawn(
    role: Literal["stream", "answer"],
    line: socket.socket,
    *,
    pass_fds: Sequence[int] = (),
    env: Mapping[str, str] | None = None,
) -> "subprocess.Popen[bytes]":
    """Start a new interpreter, which does not inherit the caller's CUDA state as a fork would.

    It is born with signals blocked, since schedulers signal every process of a job. It ends with its parent.
    """
    package_home = os.path.dirname(PACKAGE_DIRECTORY)
    search_path = os.pathsep.join(map(os.path.abspath, [*filter(None, sys.path), package_home]))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        process = subprocess.Popen(
            # -S starts faster, and keeps an injected agent out.
            [sys.executable, "-S", "-m", "gpumemd.sampler_main", role, str(os.getpid())],
            stdin=line.fileno(),
            stdout=subprocess.DEVNULL,
            env={**os.environ, **(env or {}), "PYTHONPATH": search_path},
            cwd="/",
            pass_fds=pass_fds,
            start_new_session=True,
        )
        spawned[process.pid] = process
        return process
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
