"""Reads that may never return, such as the command line of a process that is stuck in the kernel."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_STUCK_SECONDS = 0.05


class PendingRead(Generic[T]):
    """`value` is None until the read is done, and if it failed."""

    def __init__(self, read: Callable[[], T | None]) -> None:
        self.value: T | None = None
        self._read = read
        self.done = False
        self._unfinished = threading.Lock()  # An Event takes several times as long to make and to set.
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            with contextlib.suppress(OSError):
                self.value = self._read()
        finally:
            self.done = True
            self._unfinished.release()

    def wait(self, seconds: float) -> bool:
        return self.done or self._unfinished.acquire(timeout=seconds)


class BackgroundReader:
    """Does reads in a thread. When one of them is stuck, a new thread takes over the rest."""

    def __init__(self) -> None:
        self._queue: deque[PendingRead[Any]] = deque()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._last_start = 0.0
        self._no_waiting_until = 0.0

    def start(self, read: Callable[[], T | None], wait_seconds: float = 0) -> PendingRead[T]:
        pending = PendingRead(read)
        self._queue.append(pending)
        self.keep_going()
        # After a wait in vain there is none for a while, so that many stuck reads cannot add up.
        if wait_seconds and time.monotonic() > self._no_waiting_until and not pending.wait(wait_seconds):
            self._no_waiting_until = time.monotonic() + 10 * wait_seconds
        return pending

    def keep_going(self) -> None:
        with self._lock:
            now = time.monotonic()
            if self._queue and (not self._thread or now > self._last_start + _STUCK_SECONDS):
                self._last_start = now
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None if self._thread is threading.current_thread() else self._thread
                    return
                pending, self._last_start = self._queue.popleft(), time.monotonic()
            pending.run()
