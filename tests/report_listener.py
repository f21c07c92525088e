"""A socket that takes the agent's reports as they are, and checks each against the daemon's model."""

import json
import socket
import threading

from gpumemd import reports


class ReportListener:
    def __init__(self, path):
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(str(path))
        self._server.listen()
        self._lines = []

    def start(self):
        """Until this is called, it is a daemon that has stalled."""
        self._server.settimeout(0.02)
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        return self

    def _accept(self):
        readers = []
        while True:
            is_last = self._ending.is_set()
            try:
                connection, _ = self._server.accept()
            except TimeoutError:
                if is_last:
                    break
                continue
            readers.append(threading.Thread(target=self._read, args=[connection], daemon=True))
            readers[-1].start()
        for reader in readers:
            reader.join()

    def _read(self, connection):
        with connection, connection.makefile("rb") as lines:
            for line in lines:
                self._lines.append(line)

    def so_far(self):
        lines = self._lines.copy()
        for line in lines:
            reports.parse(reports.SocketMessage, line)
        return [json.loads(line) for line in lines]

    def all(self):
        """Every report, once the jobs have ended."""
        self._ending.set()
        self._thread.join()
        return self.so_far()

    def close(self):
        if hasattr(self, "_thread"):
            self._ending.set()
            self._thread.join(1)
        self._server.close()


def failures_in(messages):
    """Each failure, with the pools of its report."""
    return [oom | {"pools": message["pools"]} for message in messages for oom in message.get("ooms", ())]
