"""Learns how the process ends, without replacing `sys.excepthook` or anything else of the job's."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpumemd.agent.imports import is_loaded

_MONITORING_TOOL = 4  # One of the two IDs that Python has not set aside for debuggers and the like.


class ProcessEnd(NamedTuple):
    error: BaseException | None
    status: int | None
    is_abrupt: bool = False  # No exit handler may run after this.

    def as_json(self, is_oom: bool) -> dict[str, Any]:
        ending: dict[str, Any] = {} if self.status is None else {"status": self.status}
        if self.error is not None and not is_oom and not isinstance(self.error, SystemExit):
            ending["other_error"] = True
        return ending


class ExitHooks:
    """Calls `on_end` once in each process, as soon after its last line as Python allows."""

    def __init__(self, on_end: Callable[[ProcessEnd], None]) -> None:
        self._on_end = on_end
        self._ended_in = self._multiprocessing_hooked_in = 0  # PIDs, so that a forked child starts afresh.
        self._threading_hooked = False
        self._child_error: BaseException | None = None

    def attach(self) -> None:
        if not self._threading_hooked and is_loaded("threading"):
            self._threading_hooked = True
            # Before threads are joined, and before the exit handlers of the job and of JAX free its memory.
            sys.modules["threading"]._register_atexit(self.at_exit)
        if self._multiprocessing_hooked_in != os.getpid() and is_loaded("multiprocessing.util"):
            self._multiprocessing_hooked_in = os.getpid()
            self._hook_child()
            # A child drops the finalizers that it has when it starts.
            sys.modules["multiprocessing.util"].register_after_fork(self, ExitHooks._hook_child)

    def _hook_child(self) -> None:
        """multiprocessing catches a child's error itself, and leaves through `os._exit`."""
        sys.modules["multiprocessing.util"].Finalize(None, self._at_child_exit, exitpriority=100)
        # Newer Pythons run the finalizers after the error is gone. This watches that one function.
        if monitoring := getattr(sys, "monitoring", None):
            with contextlib.suppress(ValueError):  # The ID is taken, perhaps by us.
                monitoring.use_tool_id(_MONITORING_TOOL, "gpumemd")
                monitoring.register_callback(_MONITORING_TOOL, monitoring.events.LINE, self._note_child_error)
                code = sys.modules["multiprocessing.process"].BaseProcess._bootstrap.__code__
                monitoring.set_local_events(_MONITORING_TOOL, code, monitoring.events.LINE)

    def _note_child_error(self, *_: object) -> None:
        error = sys.exc_info()[1]
        if error is not None and _reached(error, "_bootstrap"):
            self._child_error = error

    def _at_child_exit(self) -> None:
        if _is_multiprocessing_child():
            self._note_child_error()
            error, self._child_error = self._child_error, None
            self._end(ProcessEnd(error, _child_status(error), is_abrupt=True))

    def at_exit(self) -> None:
        if _is_multiprocessing_child():
            self._at_child_exit()
        elif (error := _uncaught_error()) is None:
            self._end(ProcessEnd(None, None))  # Python does not tell what `sys.exit` was given.
        else:
            self._end(ProcessEnd(error, 130 if isinstance(error, KeyboardInterrupt) else 1))

    def _end(self, end: ProcessEnd) -> None:
        if self._ended_in != os.getpid():
            self._ended_in = os.getpid()
            with contextlib.suppress(Exception):
                self._on_end(end)


def _is_multiprocessing_child() -> bool:
    return is_loaded("multiprocessing.process") and bool(
        sys.modules["multiprocessing.process"].parent_process()
    )


def _reached(error: BaseException, function: str) -> bool:
    return error.__traceback__ is not None and error.__traceback__.tb_frame.f_code.co_name == function


def _child_status(error: BaseException | None) -> int:
    code = error.code if isinstance(error, SystemExit) else error
    return 0 if code is None else code & 0xFF if isinstance(code, int) else 1


def _uncaught_error() -> BaseException | None:
    """Python keeps it in `sys.last_value`. So do pytest and shells, for errors that they caught."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    top = error.__traceback__.tb_frame
    return error if top.f_back is None and top.f_globals.get("__name__") in ("__main__", "runpy") else None
