"""Starts the command, and passes signals and its exit status through."""

import contextlib
import ctypes
import errno
import os
import resource
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

from gpumemd.units import KIB

_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
    signal.SIGCONT,
}


class Outcome(NamedTuple):
    """`status` is negative for a signal. `largest_rss` is the kernel's exact mark for the largest process."""

    status: int
    largest_rss: int | None


def environment_as_given() -> dict[str, str]:
    """Not `os.environ`, to which Python adds LC_CTYPE in the C locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = (entry.partition("=") for entry in os.fsdecode(file.read()).split("\0"))
        return {name: value for name, _, value in entries if name}


class Command:
    """Make it before any thread, so that the signals stay blocked in all of them."""

    def __init__(self, argv: tuple[str, ...], environment: dict[str, str]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay in our tree.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        spawn = partial(os.posix_spawnp, setsigmask=mask, setsigdef=ignored_by_python)
        try:
            self.pid = spawn(argv[0], argv, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which a shell runs itself.
            self.pid = spawn("/bin/sh", ("sh", "-c", 'exec "$0" "$@"', *argv), environment)

    def wait(self, each_second: Callable[[], object]) -> Outcome:
        each_second()
        while True:
            if not (received := signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, 1)):
                each_second()
                continue
            if received.si_signo != signal.SIGCHLD:
                if not _reached_the_command_too(received):
                    with contextlib.suppress(OSError):
                        os.kill(self.pid, received.si_signo)
                continue
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if pid == self.pid:
                    # The mark starts at our own size, so only a higher one is the command's.
                    is_its_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                    return Outcome(
                        os.waitstatus_to_exitcode(status), usage.ru_maxrss * KIB if is_its_own else None
                    )


def _reached_the_command_too(received: signal.struct_siginfo) -> bool:
    """The terminal signals the whole group, except that a hangup goes to the session's leader alone."""
    is_leaders_hangup = received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
    return received.si_code == _SI_KERNEL and not is_leaders_hangup


def exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's core dump is the one to keep.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status)
