"""A job's side of a sampler that answers questions. A fault of the sampler never reaches the job."""

import contextlib
import os
import socket
import subprocess
import threading
import weakref
from typing import Any

from gpumemd.sampling.children import process as child
from gpumemd.sampling.peaks import Peaks, Watch

_ANSWER_SECONDS = 2.0


class Helper:
    """Stopped by `stop`, by being collected, or at exit. In a forked child it is as good as stopped."""

    def __init__(self, module: str) -> None:
        process, connection = child.spawn(module)
        self._channel = child.Channel(connection)
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self.stalled = False  # An answer is overdue. Until it comes, nobody is kept waiting again.
        self.stop = weakref.finalize(self, _stop, process, connection, self._owner)

    @property
    def usable(self) -> bool:
        return self.stop.alive and os.getpid() == self._owner

    def ask(self, question: object, patience: float = _ANSWER_SECONDS) -> Any:
        """The answer, or None if the sampler is stalled, has crashed or was stopped."""
        if not self.usable:
            return None
        with self._lock:
            try:
                if self.stalled:
                    if not self._channel.has_news(0):
                        return None
                    self._channel.receive()
                self._channel.send(question)
                self.stalled = True
                if not self._channel.has_news(patience):
                    return None
                answer, self.stalled = self._channel.receive(), False
            except (OSError, EOFError):
                self.stalled = False
                self.stop()
                return None
            return answer


class PeakHelper(Helper):
    """A tracker, and the last peaks that it gave."""

    def __init__(self) -> None:
        super().__init__("gpumemd.sampling.tracker")
        self._peaks = Peaks()

    def watch(self, order: Watch, patience: float) -> None:
        self._keep(self.ask(order, patience))

    def peaks(self, last: bool = False) -> Peaks:
        """Only the `last` waits for a fresh PSS or USS, since reading those stalls the job."""
        if self.usable:
            self._keep(self.ask(last))
        return self._peaks

    def _keep(self, peaks: Peaks | None) -> None:
        self._peaks = peaks or self._peaks._replace(
            peak_gpu_bytes=self._peaks.peak_gpu_bytes or None,
            note="NVML hung or crashed, so the peaks are those until it last answered",
        )


def _stop(process: "subprocess.Popen[bytes]", connection: socket.socket, owner: int) -> None:
    with connection:
        if os.getpid() != owner:
            process.returncode = 0  # It is the parent's to wait for.
            return
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)  # Unlike closing, this also works with forks holding it.
    try:
        process.wait(child.GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(child.GRACE_SECONDS)
