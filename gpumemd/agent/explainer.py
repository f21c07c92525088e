"""Calls `gpumemd.agent.explain`, which is loaded at its first use, and keeps its faults from the job."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from gpumemd.agent import imports, libcuda
from gpumemd.agent.adapters import pytorch
from gpumemd.agent.failures import Failure
from gpumemd.agent.isolation import Errand, Stopped, Wait, new_lock
from gpumemd.agent.link import Json
from gpumemd.agent.pools import clean_name
from gpumemd.injection import SNAPSHOT_VARIABLE, snapshot_of
from gpumemd.protocol import MOST_EXPLAINED_POOLS

if TYPE_CHECKING:
    from gpumemd.agent.explain import PeakRecorder

Reply = Callable[[Json], None]

_PATIENCE_SECONDS = 0.5
_loading = new_lock()


def _core() -> Any:
    if not imports.is_loaded("gpumemd.agent.explain"):
        if not _loading.acquire(timeout=_PATIENCE_SECONDS):
            raise RuntimeError("another thread is still loading the code for it")
        try:
            with imports.finder:
                __import__("gpumemd.agent.explain")
        finally:
            _loading.release()
    return sys.modules["gpumemd.agent.explain"]


class Explainer:
    def __init__(self, complain: Callable[[str, object], None]) -> None:
        self._complain = complain
        self._errands: list[Errand] = []
        self.send_last_lines: Callable[[], None] = lambda: None

    def explain(self, failure: Failure, error: BaseException | None) -> None:
        """In the thread that failed. Without an `error`, only PyTorch's observer has a device to look at."""
        try:
            if error is not None:
                failure.explanation = _core().explain_error(
                    error, failure.framework, failure.device, failure.live_bytes or 0
                )
            elif failure.device is not None:
                failure.explanation = _core().explain_failure(failure.device)
        except Exception as fault:
            self._complain("cannot explain a failed allocation", repr(fault))

    def answer(self, seconds: float | None, reply: Reply) -> None:
        """Replies later, with what is in the memory or with what grew in these seconds."""

        def look(wait: Wait) -> None:
            try:
                _relax_this_thread()
                if seconds:
                    reply({"gpus": _by_gpu("growth", _core().record_growth(seconds, wait))})
                else:
                    reply({"gpus": _by_gpu("explanation", _core().explain_now())})
            except Stopped:
                reply({"error": "the process ended while it was being recorded"})
            except Exception as fault:
                reply({"error": clean_name(str(fault) or repr(fault))})

        self._start(look)

    def record_lines(self, reply: Reply) -> None:
        """As PyTorch starts CUDA. Each new peak is sent once it is known, as the job may be killed."""
        path = os.environ.get(SNAPSHOT_VARIABLE)
        try:
            recorder = _core().PeakRecorder(sys.modules["torch"], path and snapshot_of(path, os.getpid()))
        except Exception as fault:
            self._complain("cannot record lines", repr(fault))
            return

        def follow(wait: Wait) -> None:
            try:
                while True:
                    wait(_core().POLL_SECONDS)
                    _relax_this_thread()
                    if recorder.poll():
                        self.send_last_lines()
            except Exception as fault:
                self._complain("cannot record lines", repr(fault))

        self.send_last_lines = partial(self._send_lines, recorder, reply)
        self._start(follow)

    def _send_lines(self, recorder: "PeakRecorder", reply: Reply) -> None:
        try:
            gpus = _by_gpu("peak", recorder.finish())
            reply({"gpus": gpus, "error": recorder.save_error and clean_name(recorder.save_error)})
        except Exception as fault:
            self._complain("cannot record lines", repr(fault))

    def _start(self, work: Callable[[Wait], None]) -> None:
        self._errands = [*(errand for errand in self._errands if not errand.is_done), Errand(work)]

    def stop(self) -> None:
        for errand in self._errands:
            errand.stop(_PATIENCE_SECONDS)


def _relax_this_thread() -> None:
    if cuda := libcuda.started():
        cuda.relax_this_thread()


def _by_gpu(kind: str, records: list[tuple[int, Json]]) -> list[Json]:
    return [{"uuid": _uuid(device), kind: record} for device, record in records[:MOST_EXPLAINED_POOLS]]


def _uuid(device: int) -> str | None:
    if cuda := libcuda.started():
        return cuda.uuid(device)
    return pytorch.uuid(sys.modules["torch"], device) if "torch" in sys.modules else None
