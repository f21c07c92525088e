"""Passes each signal on to the command exactly once, and stops when the command is stopped."""

import contextlib
import ctypes
import os
import select
import signal
import time
from collections.abc import Sequence

from gpumemd.cli.run.witness import Witness

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_SIGNAL_SET_BYTES = 128
_SWEEP_SECONDS = 1.0
_GRACE_SECONDS = 0.1  # A scheduler signals one process after the other.


class Relay:
    """Make it before any thread, and block the catchable signals before it is used."""

    def __init__(self, command: Sequence[str]) -> None:
        self._in_group, self._apart = (
            Witness(command, in_own_group=False),
            Witness(command, in_own_group=True),
        )
        # It only wakes us. Python's `sigtimedwait` returns garbage when it is interrupted past its deadline.
        self._alarm = ctypes.CDLL(None).signalfd(-1, b"\xff" * _SIGNAL_SET_BYTES, os.O_CLOEXEC)
        self._poller = select.poll()
        self._poller.register(self._alarm, select.POLLIN)
        self._undecided: list[tuple[int, float]] = []
        self._asked_to_stop: int | None = None
        self._next_sweep = 0.0

    def relay(self, pid: int, is_stopped: bool) -> None:
        """Returns soon after anything has happened."""
        if is_stopped and self._asked_to_stop and not self._undecided and not signal.sigpending():
            self._stop_too(self._asked_to_stop)
        due = self._undecided[0][1] if self._undecided else self._next_sweep
        self._poller.poll(max(due - time.monotonic(), 0) * 1000)
        while received := signal.sigtimedwait(CATCHABLE, 0):
            is_of_a_child = received.si_signo == signal.SIGCHLD and received.si_code > 0
            if not is_of_a_child:
                self._receive(received.si_signo, pid)
        while self._undecided and self._undecided[0][1] <= time.monotonic():
            number, _ = self._undecided.pop(0)
            if not self._has_reached(pid, number) and not self._is_overtaken(number):
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
        if time.monotonic() >= self._next_sweep and not self._undecided and not signal.sigpending():
            self._in_group.sweep()
            self._apart.sweep()
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS

    def _receive(self, number: int, pid: int) -> None:
        if number in _STOPS or number == signal.SIGCONT:  # Each cancels the other, as in the kernel.
            self._asked_to_stop = number if number in _STOPS else None
            self._undecided = [each for each in self._undecided if each[0] not in _opposites(number)]
        if not self._has_reached(pid, number):
            self._undecided.append((number, time.monotonic() + _GRACE_SECONDS))

    def _has_reached(self, pid: int, number: int) -> bool:
        in_group, apart = self._in_group.takes(number), self._apart.takes(number)
        return in_group if os.getpgid(pid) == os.getpgrp() else apart

    @staticmethod
    def _is_overtaken(number: int) -> bool:
        return not _opposites(number).isdisjoint(signal.sigpending())

    def _stop_too(self, number: int) -> None:
        """So that the shell sees its job stop. This returns when we are continued."""
        self._asked_to_stop = None
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def close(self) -> None:
        self._apart.dismiss()
        self._in_group.dismiss()


def _opposites(number: int) -> set[signal.Signals]:
    return _STOPS if number == signal.SIGCONT else {signal.SIGCONT} if number in _STOPS else set()
