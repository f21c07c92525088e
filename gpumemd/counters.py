"""Process-wide counts of the bytes in use, one for each kind of memory."""

import operator
import os
import sys
import threading

from gpumemd.units import format_bytes

KINDS = ("gpu", "cpu", "pinned", "managed", "pinned_pool")


class Counter:
    """The current bytes, the peak and the last signed change of one kind.

    Python switches threads, and runs finalizers and signal handlers, only at a call, a jump or a new
    container. An update has none of those, so it is atomic without a lock, which would triple its cost.
    """

    __slots__ = ("current", "kind", "peak", "previous")

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.current = self.peak = self.previous = 0

    def last_change(self) -> int:
        return self.current - self.previous

    def allocate(self, n: int) -> None:
        self.previous = before = self.current
        self.current = now = before + n
        if now > self.peak:
            self.peak = now

    def deallocate(self, n: int) -> None:
        before = self.current
        if n <= before:
            self.previous = before
            self.current = before - n
        else:
            raise ValueError(f"cannot free {n} bytes of {self.kind}: {self.current} are allocated")


class LockedCounter(Counter):
    """A counter for Python without a GIL. The lock is reentrant because a finalizer may run under it."""

    lock = threading.RLock()

    def last_change(self) -> int:
        with self.lock:
            return super().last_change()

    def allocate(self, n: int) -> None:
        with self.lock:
            super().allocate(n)

    def deallocate(self, n: int) -> None:
        with self.lock:
            super().deallocate(n)


# A thread that held the lock at the fork does not exist in the child, and would never release it.
os.register_at_fork(after_in_child=lambda: setattr(LockedCounter, "lock", threading.RLock()))

_FREE_THREADED = "t" in sys.abiflags
_counters = {kind: LockedCounter(kind) if _FREE_THREADED else Counter(kind) for kind in KINDS}


def counter(kind: str) -> Counter:
    """Return the counter of `kind`, for a hot path that has checked its sizes already."""
    try:
        return _counters[kind]
    except KeyError:
        raise ValueError(f"unknown kind of memory {kind!r}: choose from {', '.join(KINDS)}") from None


def allocate(kind: str, n: int) -> None:
    """Count `n` more bytes of `kind`."""
    counter(kind).allocate(_byte_count(n))


def deallocate(kind: str, n: int) -> None:
    """Count `n` fewer bytes of `kind`. Freeing more than is allocated raises and changes nothing."""
    counter(kind).deallocate(_byte_count(n))


def current(kind: str) -> int:
    """Return the bytes of `kind` in use now."""
    return counter(kind).current


def peak(kind: str) -> int:
    """Return the most bytes of `kind` that were in use at once."""
    return counter(kind).peak


def last_change(kind: str) -> int:
    """Return the size of the last allocation of `kind`, or minus that of the last release."""
    return counter(kind).last_change()


def in_use() -> dict[str, int]:
    """Return the current bytes of every kind, or nothing if this process has never counted any."""
    if not any(map(peak, KINDS)):
        return {}
    return {kind: current(kind) for kind in KINDS}


def summary() -> str:
    """Return the current bytes of every kind as one line: "gpu 1.5 GiB, cpu 0 B, ..."."""
    return ", ".join(f"{kind} {format_bytes(current(kind))}" for kind in KINDS)


def _byte_count(n: int) -> int:
    count = operator.index(n)
    if count < 0:
        raise ValueError(f"a size cannot be negative: {count}")
    return count
