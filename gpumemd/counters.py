"""Process-wide counts of the bytes in use, one for each kind of memory."""

import operator
import os
import weakref
from _thread import RLock

from gpumemd.units import format_bytes

KINDS = ("gpu", "cpu", "pinned", "managed", "pinned_pool")


# Reentrant, because a finalizer or signal handler may count while its own thread holds the lock.
_lock = RLock()


def _renew_lock() -> None:
    """A thread that held the lock at the fork does not exist in the child, and would never release it."""
    global _lock
    _lock = RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _Lease(weakref.ref[object]):
    """The bytes that are counted for an object."""

    __slots__ = ("size",)
    size: int


class Counter:
    """The current bytes, the peak and the last signed change of one kind.

    The lock keeps other threads out. A signal handler or finalizer of the same thread can run at any call,
    and between lines under a trace function. So each update reads and writes in one line with no call.
    """

    __slots__ = ("_current", "_ended", "_leases", "_on_end", "_peak", "_previous", "kind")

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._current = self._peak = self._previous = 0
        self._leases: set[_Lease] = set()
        self._ended: dict[_Lease, None] = {}
        # Ctrl-C can cut a finalizer short if it is written in Python, and is then lost. This one is not.
        self._on_end = self._ended.setdefault

    def current(self) -> int:
        with _lock:
            self._subtract_ended()
            return self._current

    def peak(self) -> int:
        return self._peak

    def last_change(self) -> int:
        with _lock:
            self._subtract_ended()
            return self._current - self._previous

    def allocate(self, n: int) -> None:
        with _lock:
            self._subtract_ended()
            self._previous, self._current = self._current, (now := self._current + n)
            self._peak = now if now > self._peak else self._peak

    def deallocate(self, n: int) -> None:
        with _lock:
            self._subtract_ended()
            if n > self._current:
                raise ValueError(f"cannot free {n} bytes of {self.kind}: {self._current} are allocated")
            self._previous, self._current = self._current, self._current - n

    def count_while_alive(self, owner: object, n: int) -> None:
        """Count `n` more bytes until `owner` is gone."""
        lease = _Lease(owner, self._on_end)
        lease.size = 0
        self._leases.add(lease)
        with _lock:
            self._subtract_ended()
            self._previous, self._current, lease.size = self._current, (now := self._current + n), n
            self._peak = now if now > self._peak else self._peak

    def _subtract_ended(self) -> None:
        """Each step can be repeated, so the next call finishes the work of one that was interrupted."""
        for lease in self._ended.copy():
            self._previous, self._current, lease.size = self._current, self._current - lease.size, 0
            self._leases.discard(lease)
            self._ended.pop(lease, None)


_counters = {kind: Counter(kind) for kind in KINDS}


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
    return counter(kind).current()


def peak(kind: str) -> int:
    """Return the most bytes of `kind` that were in use at once."""
    return counter(kind).peak()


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
