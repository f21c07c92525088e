"""Every signal that can be caught reaches the command of `gpumemd run` exactly once."""

import json
import os
import signal
from collections import Counter

import psutil
import pytest

from gpumemd.units import GIB
from harness import GPUMEMD, wait_for

STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# SIGCONT and the stop signals cancel each other, so they are tested apart.
SIGNALS = sorted(
    signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGRTMAX} - STOPS
)
RUN_IN_OWN_GROUP = [
    *GPUMEMD[:1],
    "-c",
    "import os, sys; os.setpgrp(); os.execv(sys.argv[1], sys.argv[1:])",
    *GPUMEMD,
    "run",
]
COUNTING = """
    import os, signal
    got, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda *_: None)

    def until_the_last():
        numbers = b""
        while signal.SIGRTMAX not in numbers:
            numbers += os.read(got, 999)
        return list(numbers.replace(bytes([signal.SIGRTMAX]), b""))
"""


def received(worker):
    """`run` passes signals on in order, so all others have come when this last one has."""
    worker.process.send_signal(signal.SIGRTMAX)
    return Counter(worker.value("until_the_last()"))


def send(how, run, number):
    if how == "to the group":
        os.killpg(run, number)
        return
    everyone = (
        [] if how == "to run" else [child.pid for child in psutil.Process(run).children(recursive=True)]
    )
    for pid in sorted([run, *everyone], reverse=how == "to each, children first"):
        os.kill(pid, number)


@pytest.mark.parametrize("leaves_the_group", [False, True])
def test_every_signal_arrives_once_however_it_is_sent(leaves_the_group, gpu, job, scratch):
    worker = job(COUNTING, prefix=[*RUN_IN_OWN_GROUP, "--json", scratch / "report"])
    if leaves_the_group:
        worker.do("os.setsid()")
    for how in ("to run", "to the group", "to each", "to each, children first"):
        for number in SIGNALS:
            if not (
                number == signal.SIGSEGV and "each" in how
            ):  # The simulator's sampler takes it for a crash.
                send(how, worker.pid, number)
        assert received(worker) == Counter(SIGNALS) - Counter([signal.SIGSEGV] * ("each" in how)), how
    gpu.hold(worker.value("os.getpid()"), 40 * GIB)
    worker.do("import time; time.sleep(0.5)")  # A real process is on its GPU for that long too.
    assert worker.finish() == 0
    report = json.loads((scratch / "report").read_text())
    assert (report["peak_gpu_bytes"], report["note"]) == (40 * GIB, None)


def test_a_signal_to_the_group_arrives_once_even_if_run_is_held_up(job):
    worker = job(COUNTING, prefix=RUN_IN_OWN_GROUP)
    worker.process.send_signal(signal.SIGSTOP)
    os.killpg(worker.pid, signal.SIGTERM)
    worker.process.send_signal(signal.SIGCONT)
    assert received(worker) == {signal.SIGTERM: 1, signal.SIGCONT: 1}


@pytest.mark.parametrize("how", ["to run", "to the group"])
def test_it_stops_and_goes_on_with_its_command(how, job):
    worker = job("import os", prefix=RUN_IN_OWN_GROUP)
    command = psutil.Process(worker.value("os.getpid()"))
    for _ in range(2):
        send(how, worker.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(worker.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert command.status() == psutil.STATUS_STOPPED
        send(how, worker.pid, signal.SIGCONT)
        assert worker.value("1 + 1") == 2
    assert worker.finish() == 0


def test_it_does_not_stop_for_a_command_that_handles_the_signal_or_is_stopped_alone(job):
    worker = job(COUNTING, prefix=RUN_IN_OWN_GROUP)
    os.killpg(worker.pid, signal.SIGTSTP)
    assert received(worker) == {signal.SIGTSTP: 1}
    os.killpg(worker.pid, signal.SIGCONT)
    assert received(worker) == {signal.SIGCONT: 1}
    command = psutil.Process(worker.value("os.getpid()"))
    command.suspend()
    wait_for(lambda: command.status() == psutil.STATUS_STOPPED)
    command.resume()
    assert worker.finish() == 0
