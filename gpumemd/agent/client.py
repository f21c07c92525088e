"""A job's client: one background thread that reads its pools and reports them."""

import contextlib
import select
import socket
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable

from gpumemd import counters, sockets
from gpumemd.agent import adapters, failures, libcuda
from gpumemd.agent.inventory import Inventory, Read
from gpumemd.agent.isolation import WarySocket, start_unseen_thread
from gpumemd.agent.link import Json, Link, links_to_runs
from gpumemd.agent.pools import PoolReading, checked_size, checked_uuid, clean_name
from gpumemd.protocol import MOST_OOMS
from gpumemd.ratelimit import RateLimit

INTERVAL_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 0.05  # The job waits no longer than this for a fresh reading of its pools.


class Client:
    """Made by `gpumemd.register`. In a forked child it does nothing."""

    def __init__(self) -> None:
        self.closed = False
        self._name: str | None = None
        self._allow_trim = self._announced = False
        self._pools: list[PoolReading] = []
        self._ooms: deque[Json] = deque(maxlen=100_000)
        self._urgent_reports = RateLimit(per_second=10, burst=100)
        self._early_reports = RateLimit(per_second=5, burst=20)
        self._waiting: deque[threading.Event] = deque()
        self._complaints: set[str] = set()
        self._daemon = Link(sockets.connect_to_daemon)
        self._links = [self._daemon, *links_to_runs()]
        self._sending = threading.Lock()
        self._adapters = adapters.Adapters(self._on_oom)
        self._inventory = Inventory(self._adapters, self._complain)
        self._alarm: list[WarySocket] = []
        self._finished = threading.Event()
        try:
            self._set_alarm()
            start_unseen_thread(self._run)
        except (OSError, RuntimeError) as error:
            self._complain("cannot report this process's pools", error)
            self.disown()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def configure(self, name: str | None, allow_trim: bool | None, announce: bool) -> None:
        self._name = clean_name(name) if name else self._name
        self._allow_trim = self._allow_trim if allow_trim is None else bool(allow_trim)
        self._announced = self._announced or announce
        self._wake()

    def add_pool(
        self,
        name: str,
        read: Read,
        *,
        gpu: object = None,
        within: str | None = None,
        trim: Callable[[int], object] | None = None,
    ) -> None:
        """Report a pool. `read()` returns (reserved_bytes, used_bytes), and is called from another thread.

        `gpu` is the GPU's UUID, or None for host memory. `within` names the pool that this one is allocated
        from, such as "pytorch". `trim(keep_bytes)` gives cached memory back. The same name and GPU replace.
        """
        if not name or not callable(read):
            raise ValueError("a pool needs a name, and a function that returns (reserved_bytes, used_bytes)")
        parent = clean_name(within) if within else None
        self._inventory.add(
            PoolReading(clean_name(name), checked_uuid(gpu), 0, 0, within=parent, trim=trim), read
        )
        self._wake()

    def remove_pool(self, name: str) -> None:
        """Stop reporting the added pools of this name."""
        self._inventory.remove(clean_name(name))
        self._wake()

    def report_oom(self, requested_bytes: int | None = None, *, gpu: object = None) -> None:
        """Report a failed allocation. It is on its way when this returns, so the process may end at once."""
        self._on_oom(failures.Failure(requested_bytes, gpu))

    def report_fatal_oom(self) -> None:
        """At exit: report the uncaught error that ends the job, if it is a framework's out-of-memory."""
        with contextlib.suppress(Exception):
            if failure := failures.fatal_failure(self._adapters.observes_pytorch):
                self._on_oom(failure)

    def close(self) -> None:
        """Send a last report and leave the daemon."""
        if not self.closed:
            self._report_now()
            self.closed = True
            self._wake()
            # It must not be inside a framework when the interpreter shuts down.
            self._finished.wait(_LONGEST_WAIT_SECONDS)

    def disown(self) -> None:
        """Drop the connections without a word, as a forked child must."""
        self.closed = True
        for link in self._links:
            link.close()
        for end in self._alarm:
            end.close()

    def has_used_gpu(self) -> bool:
        return bool(self._pools) or libcuda.started() is not None

    def _on_oom(self, failure: failures.Failure) -> None:
        if self.closed:
            return
        oom: Json = {}
        for field, value, check in (
            ("gpu", failure.gpu, checked_uuid),
            ("requested_bytes", failure.requested_bytes, checked_size),
            ("limit_bytes", failure.limit_bytes, checked_size),
        ):
            try:
                if value is not None:
                    oom[field] = check(value)
            except Exception as error:
                self._complain(f"report_oom leaves out {field}", error)
        self._ooms.append(oom)
        if self._urgent_reports.allow():  # The rest of a flood goes with the next report.
            self._report_now()

    def _report_now(self) -> None:
        """The agent's thread does the reading: the caller may hold a lock that a pool's `read` takes."""
        self._waiting.append(sent := threading.Event())
        self._wake()
        if not sent.wait(_LONGEST_WAIT_SECONDS):
            with contextlib.suppress(Exception):
                self._send({})

    def _set_alarm(self) -> None:
        earlier, self._alarm = self._alarm, [WarySocket(end) for end in socket.socketpair()]
        for end in earlier:
            end.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError, IndexError):
            self._alarm[0].send(b".")

    def _complain(self, subject: str, error: object) -> None:
        if subject not in self._complaints and len(self._complaints) < 100:
            self._complaints.add(subject)
            with contextlib.suppress(Exception):  # The job may have made warnings errors.
                warnings.warn(f"gpumemd: {subject}: {error}", RuntimeWarning, stacklevel=1)

    # The agent's thread.

    def _run(self) -> None:
        while not self.closed and not sys.is_finalizing():
            try:
                self._report({})
                self._sleep()
            except Exception as error:
                self._complain("cannot report", repr(error))
                time.sleep(INTERVAL_SECONDS)
        self.disown()
        self._finished.set()

    def _sleep(self) -> None:
        # All clients wake at the same instant, so the daemon wakes once for them all.
        wake_at = (time.monotonic() // INTERVAL_SECONDS + 1) * INTERVAL_SECONDS
        while (pause := wake_at - time.monotonic()) > 0:
            links = {link.connection.fileno(): link for link in self._links if link.connection}
            poller = select.poll()
            for descriptor in (self._alarm[1].fileno(), *links):
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(pause * 1000):
                if descriptor not in links:
                    if self._answer_alarm():
                        return
                    continue
                with self._sending:
                    messages = links[descriptor].receive()
                for message in messages if links[descriptor] is self._daemon else ():
                    self._obey(message)

    def _answer_alarm(self) -> bool:
        """Whether to report now. Mere changes that come thick and fast wait for the next report."""
        try:
            is_intact = bool(self._alarm[1].recv(4096))
        except OSError:
            is_intact = False
        if not is_intact:  # The job has closed its descriptors.
            self._set_alarm()
        return self.closed or bool(self._waiting) or self._early_reports.allow()

    def _obey(self, message: Json) -> None:
        if "error" in message:
            self._complain("the daemon refused a report", message["error"])
            self._daemon.resend()
        elif self._allow_trim and (request := message.get("trim")):
            answer = self._inventory.trim(request["pool"], request["keep_bytes"])
            self._report({"trimmed": {"id": request["id"], **answer}})

    def _report(self, events: Json) -> None:
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        ooms = len(self._ooms)  # Later ones wait for a reading that is newer than they are.
        self._pools = self._inventory.read()
        self._send(events, ooms)
        for sent in waiting:
            sent.set()

    def _send(self, events: Json, most_ooms: int = sys.maxsize) -> None:
        if not self._sending.acquire(timeout=_LONGEST_WAIT_SECONDS):
            return
        try:
            ooms = _merge([self._ooms.popleft() for _ in range(min(most_ooms, len(self._ooms)))])
            self._announced = self._announced or bool(self._pools or ooms)
            if self._announced and not self.closed:
                state = {
                    "name": self._name,
                    "allow_trim": self._allow_trim,
                    "pools": [pool.as_json() for pool in self._pools],
                    "counters": counters.in_use(),
                }
                for link in self._links:
                    link.send(state, events | {"ooms": ooms} if ooms else events)
        finally:
            self._sending.release()


def _merge(ooms: list[Json]) -> list[Json]:
    """One entry for each GPU: its first failure, with a count."""
    by_gpu: dict[str | None, Json] = {}
    for oom in ooms:
        by_gpu.setdefault(oom.get("gpu"), oom | {"count": 0})["count"] += 1
    return list(by_gpu.values())[:MOST_OOMS]
