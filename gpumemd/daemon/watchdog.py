"""Lets no part fail unseen: it is logged and tried again, and /livez tells if that is no help."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator

log = logging.getLogger(__name__)

FAILURES_IN_A_ROW = 5
_RESTART_SECONDS = 1.0
_REPEAT_IN_LOG_SECONDS = 600.0


class Watchdog:
    def __init__(self) -> None:
        self.first_failure: str | None = None
        self._failures: dict[str, tuple[int, str]] = {}
        self._logged: dict[str, tuple[str, float]] = {}

    @property
    def problem(self) -> str | None:
        failing = (
            f"{part} keeps failing: {cause}"
            for part, (count, cause) in self._failures.items()
            if count >= FAILURES_IN_A_ROW
        )
        return next(failing, None)

    def failed(self, part: str, details: str) -> None:
        """The last line of `details` is the cause."""
        cause, now = details.strip().splitlines()[-1].partition(":")[0], time.monotonic()
        self.first_failure = self.first_failure or f"{part} failed with {cause}"
        self._failures[part] = self._failures.get(part, (0, ""))[0] + 1, cause
        last_cause, logged_at = self._logged.get(part, ("", 0.0))
        if cause != last_cause or now > logged_at + _REPEAT_IN_LOG_SECONDS:
            self._logged[part] = cause, now
            log.error("%s failed and will be tried again: %s", part, details.strip())

    def recovered(self, part: str) -> None:
        self._failures.pop(part, None)

    @contextlib.contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """For a step that its caller repeats."""
        try:
            yield
        except Exception:
            self.failed(part, traceback.format_exc())
        else:
            self.recovered(part)

    def keep_running(self, part: str, work: Callable[[], Awaitable[None]]) -> "asyncio.Task[None]":
        """Start the work again whenever it fails. It calls `recovered` itself."""

        async def repeat() -> None:
            while True:
                try:
                    return await work()
                except Exception:
                    self.failed(part, traceback.format_exc())
                await asyncio.sleep(_RESTART_SECONDS)

        return asyncio.create_task(repeat())
