"""Starts a streaming sampler. It needs no event loop, so `run` can do it before it loads the rest."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from gpumemd.sampling.children.channel import encode
from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.children.process import START_SECONDS, spawn
from gpumemd.sampling.readings import Assignment

CALL_PATIENCE = 3.0  # Calls stall for some 200 ms in normal use.


class Launched(NamedTuple):
    assignment: Assignment
    process: "subprocess.Popen[bytes]"
    line: socket.socket
    heartbeat: Heartbeat


def launch(assignment: Assignment, env: Mapping[str, str]) -> Launched:
    with contextlib.ExitStack() as stack:
        descriptor = Heartbeat.allocate()
        stack.callback(os.close, descriptor)
        heartbeat = Heartbeat(descriptor)
        heartbeat.promise(START_SECONDS)
        line, theirs = socket.socketpair()
        line.sendall(encode((assignment, descriptor)))
        process = spawn("stream", stack.enter_context(theirs), pass_fds=[descriptor], env=env)
    return Launched(assignment, process, line, heartbeat)
