"""A failed allocation with the figures of its moment, and how to find one in the error that ends a job."""

import contextlib
import copy
import math
import opcode
import sys
import time
from collections.abc import Iterator
from typing import Any

from gpumemd.agent import libcuda, wordings
from gpumemd.agent.adapters import pytorch
from gpumemd.agent.inventory import JobReading
from gpumemd.agent.pools import PoolReading
from gpumemd.protocol import pool_key

_REPORTED = (
    *("at", "gpu", "requested_bytes", "limit_bytes", "free_bytes"),
    *("framework", "allocator", "outside_pool", "fatal", "counted", "explanation"),
)
# These carry another process's error, which that process reports.
_RELAYED = {
    "ProcessRaisedException",
    "ChildFailedError",
    "RayTaskError",
    "RemoteTraceback",
    "_RemoteTraceback",
}
_JUST_BEFORE_SECONDS = 5


class Failure:
    """The fields of a report's `ooms[]`, and the pools that go with them."""

    gpu: str | None = None
    requested_bytes: int | None = None
    limit_bytes: int | None = None
    free_bytes: int | None = None
    framework: str | None = None
    allocator: str | None = None
    outside_pool = fatal = counted = False
    explanation: dict[str, Any] | None = None
    live_bytes: int | None = None  # By the time of its error, the failed call has freed what it had.
    device: int | None = None  # CUDA's ordinal of `gpu`.
    pool: PoolReading | None = None  # The pool that failed, where the failing thread could read it.
    reading: JobReading | None = None  # All pools, once the agent's thread has read them.

    def __init__(self) -> None:
        self.at = time.monotonic()

    def complete(self, reading: JobReading) -> None:
        """Keep the reading that goes with this failure, and take the pool's limit from it."""
        if self.reading:
            return
        pools = {pool.key: pool for pool in reading.pools}
        if self.pool:
            pools[self.pool.key] = self.pool
        own = pools.get(pool_key(self.framework or "", self.gpu))
        if own and (live := self.live_bytes or 0) > own.used_bytes:
            pools[own.key] = own._replace(used_bytes=live, reserved_bytes=max(own.reserved_bytes, live))
        self.reading = JobReading.within_limits(self.at if self.pool else reading.at, pools, reading.problems)
        if own and self.limit_bytes is None and not self.outside_pool:
            self.limit_bytes = own.limit_bytes

    def again_as(self, fatal: "Failure") -> "Failure":
        again = copy.copy(self)
        again.fatal = again.counted = True
        again.framework = self.framework or fatal.framework
        again.device = fatal.device if self.device is None else self.device
        return again

    def as_json(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in _REPORTED)
        return {name: value for name, value in values if value is not None and value is not False}


def fatal_failure(uncaught: BaseException | None) -> tuple[BaseException, Failure] | None:
    """The out-of-memory error that the job ends of, if there is one, and its failure."""
    for error in _causes(uncaught):
        with contextlib.suppress(Exception):  # Its `__str__` is the job's code.
            if wording := wordings.recognise(error):
                return error, _from_wording(wording)
    return None


def same_as(fatal: Failure, reported: list[Failure]) -> Failure | None:
    """The failure that was reported when this error was raised."""
    for earlier in reversed(reported):
        is_recent = fatal.at - earlier.at < _JUST_BEFORE_SECONDS
        # One from `report_oom` names no framework.
        same_source = earlier.framework == fatal.framework if earlier.framework else is_recent
        if fatal.outside_pool or not same_source:
            continue
        if earlier.requested_bytes and fatal.requested_bytes:
            # Messages round their sizes, to one decimal at worst.
            if math.isclose(earlier.requested_bytes, fatal.requested_bytes, rel_tol=0.05):
                return earlier
        elif earlier is reported[-1] and is_recent:
            return earlier
    return None


def _from_wording(wording: wordings.Wording) -> Failure:
    failure = Failure()
    failure.fatal = True
    failure.framework, failure.outside_pool = wording.framework, wording.outside_pool
    failure.requested_bytes, failure.free_bytes = wording.requested_bytes, wording.free_bytes
    failure.limit_bytes, failure.live_bytes = wording.limit_bytes, wording.live_bytes
    with contextlib.suppress(Exception):
        _find_gpu(failure, wording.ordinal)
    if wording.framework == pytorch.NAME:
        with contextlib.suppress(Exception):
            failure.allocator = pytorch.allocator(sys.modules["torch"])
    return failure


def _find_gpu(failure: Failure, ordinal: int | None) -> None:
    """The GPU that the message names, else the only one in use, else the only one that the job can see."""
    failure.device = ordinal
    if not (cuda := libcuda.started()):
        return
    devices = [ordinal] if ordinal is not None else cuda.devices_in_use() or range(cuda.device_count() or 0)
    if len(devices) == 1:
        failure.gpu, failure.device = cuda.uuid(devices[0]), devices[0]


def _causes(uncaught: BaseException | None) -> Iterator[BaseException]:
    errors = [] if uncaught is None else [uncaught]
    for _ in range(100):  # A chain can be a loop.
        if not errors:
            return
        error = errors.pop(0)
        if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code):
            continue
        if any(kind.__name__ in _RELAYED for kind in (*type(error).__mro__, type(error.__cause__))):
            continue
        yield error
        if error.__cause__ is not None:
            errors.append(error.__cause__)
        elif error.__context__ is not None and not error.__suppress_context__ and _gives_up(error):
            errors.append(error.__context__)
        if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
            errors += error.exceptions  # type: ignore[attr-defined]


def _gives_up(error: BaseException) -> bool:
    """Whether the earlier error's handler raised this one on purpose, unlike a bug in a fallback."""
    if isinstance(error, SystemExit):
        return True
    last, handler = error.__traceback__, error.__context__ and error.__context__.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or not handler or last.tb_frame is not handler.tb_frame:
        return False
    return last.tb_frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
