"""What runs inside a user's job. It needs only the standard library, so it can be injected anywhere."""

import atexit
import os
import threading

from gpumemd.agent.client import Client
from gpumemd.injection import ALLOW_TRIM_VARIABLE, NAME_VARIABLE

__all__ = ["Client", "register", "report_oom"]

_client: Client | None = None
_lock = threading.RLock()
_injected = False
_child_may_report = False


def register(name: str | None = None, *, allow_trim: bool | None = None) -> Client:
    """Report this process's pools to the daemon, whenever one runs. The frameworks' pools are found.

    A process has one client: registering again returns it, and changes only what is given.
    Trims are not allowed until this, or the injection, allows them.
    """
    client = _running_client()
    client.configure(name, allow_trim, announce=True)
    return client


def report_oom(requested_bytes: int | None = None, *, gpu: object = None) -> None:
    """`Client.report_oom` on this process's client, if it has one."""
    if _client:
        _client.report_oom(requested_bytes, gpu=gpu)


def inject() -> None:
    """Register on behalf of a program that knows nothing of us. It stays unseen until it has a pool."""
    global _injected
    _injected = True
    allow_trim = os.environ.get(ALLOW_TRIM_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")
    _running_client().configure(os.environ.get(NAME_VARIABLE, "").strip(), allow_trim, announce=False)


def _running_client() -> Client:
    global _client
    with _lock:
        if _client is None or _client.closed:
            _client = Client()
        return _client


def _before_fork() -> None:
    global _child_may_report
    # After CUDA has started a child cannot use it, and would only repeat its parent's figures.
    _child_may_report = _injected and _client is not None and not _client.has_used_gpu()


def _in_forked_child() -> None:
    global _client, _lock
    inherited, _client, _lock = _client, None, threading.RLock()
    if inherited:
        inherited.disown()
    if _child_may_report:
        inject()


def _at_exit() -> None:
    if _client:
        _client.report_fatal_oom()
        _client.close()


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
atexit.register(_at_exit)
