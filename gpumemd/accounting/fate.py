"""Whether a process ended of a failed allocation, where its agent has not said so."""

import signal
from typing import Literal

from gpumemd.accounting.occurrence import Occurrence

Fate = Literal["fatal", "caught", "unknown"]

STOPPED_FROM_OUTSIDE = tuple(128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
_DYING_SECONDS = 5.0  # From a failure to the end of a process that dies of it.
_UNWINDING_SECONDS = 2.0  # From a failure to the exit handlers of such a process.
_LONGEST_WAIT_SECONDS = 40.0


def fate_of(failure: Occurrence, last_seen_alive: float, now: float) -> Fate | None:
    """None while it is too early to say."""
    client, host = failure.client, failure.host
    assert client
    has_ended = host.ended if host else client.has_left
    if client.ending and client.ending_at:
        if client.ending.other_error or client.ending_at > failure.at + _UNWINDING_SECONDS:
            return "caught"
    elif (last_seen_alive if host else client.heard_at) > failure.at + _DYING_SECONDS:
        return "caught"
    if not has_ended:
        return "unknown" if now > failure.at + _LONGEST_WAIT_SECONDS else None
    status = host.status if host else client.ending and client.ending.status
    if status is None or status in STOPPED_FROM_OUTSIDE:
        return "unknown"
    return "fatal" if status else "caught"
