"""The agent's thread, which reads a job's pools and sends its reports."""

import contextlib
import sys
import time
import warnings
from collections import deque
from typing import TypeVar

from gpumemd import __version__, sockets
from gpumemd.agent.explainer import Explainer, Reply
from gpumemd.agent.failures import Failure
from gpumemd.agent.inventory import Inventory, JobReading
from gpumemd.agent.isolation import Bell, new_lock, pause, start_unseen_thread
from gpumemd.agent.link import Json, Link, links_to_runs, merge_ooms
from gpumemd.protocol import MOST_OOMS
from gpumemd.ratelimit import RateLimit

INTERVAL_SECONDS = 1.0
# The job waits this long for a fresh reading, and as long again for the report to leave without one.
_FAILURE_WAIT_SECONDS = 0.075
_EXIT_WAIT_SECONDS = 0.5
_RETRY_SECONDS = 0.005

Item = TypeVar("Item")


class Reporter:
    def __init__(self, name: str | None, allow_trim: bool) -> None:
        self.name, self.allow_trim = name, allow_trim
        self.closed = self.announced = False
        self._last: Bell | None = None  # Of the caller that waits for what may be the last report.
        self.ending: Json | None = None
        self.inventory = Inventory(self.complain)
        self.explainer = Explainer(self.complain)
        self.recent_failures: deque[Failure] = deque(maxlen=64)
        self._failures: deque[Failure] = deque()
        self._reading = JobReading(time.monotonic(), [], [])
        self._urgent_reports = RateLimit(per_second=10, burst=100)
        self._early_reports = RateLimit(per_second=5, burst=20)
        self._complaints: set[str] = set()
        self._runs = links_to_runs()
        self._links = [Link(sockets.daemon_paths), *self._runs]
        self._replies: deque[tuple[Link, Json]] = deque()
        self._running, self._sending = new_lock(), new_lock()
        self._alarm, self._finished = Bell(), Bell()
        self._waiting: deque[Bell] = deque()

    # The job's threads.

    def wake(self) -> bool:
        """Ask for a report, and start the thread if it is not running. Returns whether there is one."""
        self._alarm.ring()
        if not self._running.locked() and not self.closed:
            try:
                start_unseen_thread(self._run)
            except RuntimeError as error:
                if self.ending is None:  # Python starts no thread while it shuts down.
                    self.complain("cannot report this process's pools", error)
                return False
        return True

    def add_failure(self, failure: Failure) -> None:
        self.recent_failures.append(failure)
        self._failures.append(failure)
        if failure.fatal:
            self.report_last()
        elif self._urgent_reports.allow():  # The rest of a flood goes with the next report.
            self.report_now()

    def record_lines(self) -> None:
        self.explainer.record_lines(lambda lines: self._reply(self._runs, {"lines": lines}))

    def _reply(self, links: list[Link], event: Json) -> None:
        self._replies.extend((link, event) for link in links)
        self._alarm.ring()

    def report_now(self, seconds: float = _FAILURE_WAIT_SECONDS, bell: Bell | None = None) -> None:
        """The agent's thread does the reading: the caller may hold a lock that a pool's `read` takes."""
        self._waiting.append(sent := bell or Bell())
        if not self.wake():
            self._reading = self.inventory.read(added=False)
        elif sent.wait(seconds):
            return

        def send_without_reading() -> None:
            with contextlib.suppress(Exception):
                self._send(_drain(self._failures))
                self._flush(seconds)
            sent.ring()

        try:
            start_unseen_thread(send_without_reading)  # Where no interrupt can cut a line in two.
        except RuntimeError:
            send_without_reading()
        sent.wait(seconds)

    def report_last(self) -> None:
        """Send a report that may be the last, and so tells the ending if that is known."""
        try:
            self.explainer.send_last_lines()
            self._last = Bell()
            self.report_now(_EXIT_WAIT_SECONDS, self._last)
        finally:
            self._last = None

    def close(self) -> None:
        if self.closed:
            return
        try:
            self.explainer.stop()
            self.report_last()
        finally:
            self.closed = True
            self._alarm.ring()
        if self._running.locked():  # It must not be inside a framework when the interpreter shuts down.
            self._finished.wait(_FAILURE_WAIT_SECONDS)

    def disown(self) -> None:
        self.closed = True
        for link in self._links:
            link.close()

    def complain(self, subject: str, error: object) -> None:
        if subject not in self._complaints and len(self._complaints) < 100:
            self._complaints.add(subject)
            with contextlib.suppress(Exception):  # The job may have made warnings errors.
                warnings.warn(f"gpumemd: {subject}: {error}", RuntimeWarning, stacklevel=1)

    # The agent's thread.

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):  # Two of the job's threads each started one.
            return
        while not self.closed and not sys.is_finalizing():
            try:
                self._obey_listeners()
                self._report()
            except Exception as error:
                self.complain("cannot report", repr(error))
                pause(INTERVAL_SECONDS)
            self._sleep()
        with self._sending:
            self.disown()
        self._finished.ring()

    def _sleep(self) -> None:
        # All clients wake at the same instant, so the daemon wakes once for them all.
        wake_at = (time.monotonic() // INTERVAL_SECONDS + 1) * INTERVAL_SECONDS
        while not self.closed and not self._waiting and self._alarm.wait(wake_at - time.monotonic()):
            if self._early_reports.allow():  # Changes that come faster wait for the next report.
                return

    def _obey_listeners(self) -> None:
        with self._sending:
            messages = [(link, message) for link in self._links for message in link.receive()]
        for link, message in messages:
            self._obey(link, message)

    def _obey(self, link: Link, message: Json) -> None:
        def reply_as(kind: str, question_id: int) -> Reply:
            return lambda answer: self._reply([link], {kind: {"id": question_id, **answer}})

        if "error" in message:
            self.complain("a report was refused", message["error"])
            link.resend()
        elif self.allow_trim and (request := message.get("trim")):
            reply_as("trimmed", request["id"])(self.inventory.trim(request["pool"], request["keep_bytes"]))
        elif request := message.get("explain"):
            self.explainer.answer(request.get("seconds"), reply_as("explained", request["id"]))

    def _report(self) -> None:
        waiting = _drain(self._waiting)
        count = len(self._failures)  # Later ones wait for a reading that is newer than they are.
        self._reading = self.inventory.read()
        self._send(_drain(self._failures, count))
        self._flush(_EXIT_WAIT_SECONDS)
        if self._last in waiting:  # Its caller may wake late, and the exit would cut a repeat short.
            self._last = None
        for sent in waiting:
            sent.ring()

    def _flush(self, seconds: float) -> None:
        """A report can be larger than the socket's buffer, and then leaves as the other end reads."""
        deadline = time.monotonic() + seconds
        while any(link.is_sending for link in self._links) and not self._waiting:
            if self.closed or time.monotonic() > deadline:
                return
            pause(_RETRY_SECONDS)
            with self._sending:
                for link in self._links:
                    link.flush()

    def _send(self, failures: list[Failure]) -> None:
        with self._sending:
            reading = self._reading
            self.announced = self.announced or bool(reading.pools or reading.problems or failures)
            if self.closed or not self.announced:
                return
            for link, event in _drain(self._replies):
                link.send(self._state(reading) | event)
            for failure in failures:
                failure.complete(reading)
            caught = [failure for failure in failures if not failure.fatal]
            ooms = merge_ooms(failure.as_json() for failure in caught)
            reports = [
                self._state(caught[0].reading or reading) | {"ooms": ooms[start : start + MOST_OOMS]}
                for start in range(0, len(ooms), MOST_OOMS)
            ]
            reports += [
                self._state(failure.reading or reading) | {"ooms": [failure.as_json()]}
                for failure in failures
                if failure.fatal
            ]
            reports = reports or [self._state(reading)]
            if self._last and self.ending is not None:
                reports[-1]["ending"] = self.ending
            for link in self._links:
                for report in reports:
                    link.send(report)

    def _state(self, reading: JobReading) -> Json:
        # The counters are part of the library, which the agent does not load.
        counters_in_use = getattr(sys.modules.get("gpumemd.counters"), "in_use", dict)
        return {
            "agent": __version__,
            "name": self.name,
            "allow_trim": self.allow_trim,
            "at": reading.at,
            "pools": [pool.as_json() for pool in reading.pools],
            "problems": reading.problems,
            "counters": counters_in_use(),
        }


def _drain(queue: deque[Item], most: int = sys.maxsize) -> list[Item]:
    taken = []
    with contextlib.suppress(IndexError):  # Another thread took the rest.
        for _ in range(min(most, len(queue))):
            taken.append(queue.popleft())
    return taken
