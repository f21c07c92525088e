"""Shares the loop among the users on the socket. What has to wait stays unread, and so is not lost."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

Step = Callable[[], bool]
"""Does a small piece of work, and returns whether there is more."""

_SLICE_SECONDS = 0.02
_REST_SECONDS = 0.02  # So clients together get at most half of the loop's time.


class Turns:
    def __init__(self) -> None:
        self._queues: dict[int, deque[Step]] = {}
        self._is_scheduled = False

    @property
    def is_idle(self) -> bool:
        return not self._queues

    def add(self, uid: int, step: Step) -> None:
        self._queues.setdefault(uid, deque()).append(step)
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._work)

    def _work(self) -> None:
        began = time.monotonic()
        try:
            while self._queues and time.monotonic() < began + _SLICE_SECONDS:
                uid = next(iter(self._queues))
                queue = self._queues.pop(uid)
                step = queue.popleft()
                if queue:
                    self._queues[uid] = queue
                if step():
                    self.add(uid, step)
        finally:
            self._is_scheduled = bool(self._queues)
            if self._is_scheduled:
                asyncio.get_running_loop().call_later(_REST_SECONDS, self._work)
