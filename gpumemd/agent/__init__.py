"""What runs inside a user's job. It needs only the standard library, so it can be injected anywhere."""

from gpumemd.agent import imports

with imports.finder:
    import atexit
    import contextlib
    import os

    from gpumemd.agent import ending, libcuda
    from gpumemd.agent.adapters import pytorch_hooks
    from gpumemd.agent.client import Client
    from gpumemd.agent.failures import Failure
    from gpumemd.injection import ALLOW_TRIM_VARIABLE, LINES_VARIABLE, NAME_VARIABLE

__all__ = ["Client", "register", "report_oom"]

# Each client made so far, by number. `setdefault` adds one atomically: with a lock, a signal handler
# that registers could deadlock.
_clients: dict[int, Client] = {}
_injected = _child_may_report = False


def register(name: str | None = None, *, allow_trim: bool | None = None) -> Client:
    """Report this process's pools to the daemon, whenever one runs. The frameworks' pools are found.

    A process has one client: registering again returns it, and changes only what is given.
    Trims are not allowed until this, or the environment, allows them.
    """
    client = _open_client()
    client.configure(name, allow_trim, announce=True)
    return client


def report_oom(requested_bytes: int | None = None, *, gpu: object = None) -> None:
    """`Client.report_oom` on this process's client, if it has one."""
    if client := _latest_client():
        client.report_oom(requested_bytes, gpu=gpu)


def inject() -> None:
    """Register on behalf of a program that knows nothing of us. It stays unseen until it has a pool."""
    global _injected
    _injected = True
    if not _clients:
        _open_client().configure(None, None, announce=False)


def report_ending_unwatched() -> None:
    """At the exit of an injected process whose agent never started."""
    if not _clients:
        _open_client()
        _at_exit()


def _latest_client() -> Client | None:
    return _clients.get(len(_clients) - 1)


def _open_client() -> Client:
    count = len(_clients)
    client = _clients.get(count - 1)
    if client is None or client.closed:
        allow_trim = os.environ.get(ALLOW_TRIM_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")
        client = _clients.setdefault(count, Client(os.environ.get(NAME_VARIABLE, "").strip(), allow_trim))
    _attach_hooks()
    return client


def _attach_hooks() -> None:
    """Hook into what the job has imported so far. This runs again at each import."""
    if _clients:
        for attach in (pytorch_hooks.hooks.attach_when_cuda_starts, _exit_hooks.attach):
            with contextlib.suppress(Exception):
                attach()


def _on_failure(failure: Failure) -> None:
    if client := _latest_client():
        client.report_failure(failure)


def _on_cuda_start() -> None:
    if os.environ.get(LINES_VARIABLE) and (client := _latest_client()):
        client.record_lines()


def _on_ending(how: ending.ProcessEnd) -> None:
    if client := _latest_client():
        client.report_ending(how)


def _before_fork() -> None:
    global _child_may_report
    # After CUDA has started a child cannot use it, and would only repeat its parent's figures.
    _child_may_report = _injected and not libcuda.started() and not pytorch_hooks.hooks.attached


def _in_forked_child() -> None:
    for inherited in _clients.values():
        inherited.disown()
    _clients.clear()
    if _child_may_report:
        inject()


def _at_exit() -> None:
    if client := _latest_client():
        _exit_hooks.at_exit()
        client.close()


_exit_hooks = ending.ExitHooks(_on_ending)
pytorch_hooks.hooks.on_failure = _on_failure
pytorch_hooks.hooks.on_cuda_start = _on_cuda_start
imports.finder.on_import = _attach_hooks
os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
atexit.register(_at_exit)
