"""Starts the command, waits for it, and ends as it did."""

import contextlib
import ctypes
import errno
import os
import resource
import signal
import sys
from functools import partial
from typing import NamedTuple, NoReturn

from gpumemd.cli.run.relay import CATCHABLE, Relay
from gpumemd.sampling.children.process import spawned
from gpumemd.units import KIB

_PR_SET_CHILD_SUBREAPER = 36


class Outcome(NamedTuple):
    """`status` is negative for a signal. `largest_rss` is the kernel's exact mark for the largest process."""

    status: int
    largest_rss: int | None

    @property
    def shell_status(self) -> int:
        return self.status if self.status >= 0 else 128 - self.status


def environment_as_given() -> dict[str, str]:
    """Not `os.environ`, to which Python adds LC_CTYPE in the C locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = (entry.partition("=") for entry in os.fsdecode(file.read()).split("\0"))
        return {name: value for name, _, value in entries if name}


class RunningCommand:
    def __init__(self, argv: tuple[str, ...], environment: dict[str, str]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay in our tree.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        spawn = partial(os.posix_spawnp, setsigmask=mask, setsigdef=ignored_by_python)
        try:
            self.pid = spawn(argv[0], argv, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which a shell runs itself.
            self.pid = spawn("/bin/sh", ("sh", "-c", 'exec "$0" "$@"', *argv), environment)

    def wait(self, relay: Relay) -> Outcome:
        is_stopped = False
        while True:
            changed, status, usage = os.wait4(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not changed:
                self._reap_orphans()
                relay.relay(self.pid, is_stopped)
            elif os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                is_stopped = os.WIFSTOPPED(status)
            else:
                # The mark starts at our own size, so only a higher one is the command's.
                is_its_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                return Outcome(
                    os.waitstatus_to_exitcode(status), usage.ru_maxrss * KIB if is_its_own else None
                )

    def _reap_orphans(self) -> None:
        """A sampler's status is for its supervisor to read."""
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid != self.pid:
            if ended.si_pid in spawned:
                return
            with contextlib.suppress(ChildProcessError):
                os.waitpid(ended.si_pid, 0)


def exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's core dump is the one to keep.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status)
