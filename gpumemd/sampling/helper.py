"""A job's side of a sampler that answers questions. A fault of the sampler never reaches the job."""

import contextlib
import os
import socket
import subprocess
import threading
import weakref
from typing import Any

from gpumemd.sampling import child

_ANSWER_SECONDS = 5.0


class Helper:
    """Stopped by `stop`, by being collected, or at exit. In a forked child it is as good as stopped."""

    def __init__(self, module: str) -> None:
        process, connection = child.spawn(module)
        self._channel = child.Channel(connection)
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._patience = child.START_SECONDS
        self._asked = 0
        self.stop = weakref.finalize(self, _stop, process, connection, self._owner)

    @property
    def usable(self) -> bool:
        return self.stop.alive and os.getpid() == self._owner

    def ask(self, question: object) -> Any:
        """The answer, or None if the sampler has hung, crashed or been stopped."""
        if not self.usable:
            return None
        with self._lock:
            try:
                self._channel.connection.settimeout(self._patience)
                self._asked += 1
                self._channel.send(question)
                while self._asked:  # Answers to questions that Ctrl-C cut short come first.
                    answer = self._channel.receive()
                    self._asked -= 1
            except (OSError, EOFError):
                self.stop()
                return None
            self._patience = _ANSWER_SECONDS
            return answer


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
