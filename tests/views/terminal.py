"""A command on a real pseudo-terminal."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios

from harness import GPUMEMD, wait_for

HOME = "\x1b[H"
CONTROL_SEQUENCE = r"\x1b\[[0-9;?]*[a-zA-Z]"


class Terminal:
    def __init__(self, *args, lines=24, columns=80):
        self._ours, self._its = pty.openpty()
        self._set_size(lines, columns)
        self._output = b""
        unset = ("COLUMNS", "LINES", "NO_COLOR")
        env = {name: value for name, value in os.environ.items() if name not in unset} | {"TERM": "xterm"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._its)
        self.process = subprocess.Popen([*GPUMEMD, *args], env=env, **streams)

    @property
    def output(self):
        while select.select([self._ours], [], [], 0)[0]:
            self._output += os.read(self._ours, 1 << 16)
        return self._output.decode(errors="replace")

    @property
    def screen(self):
        """The last whole frame of a live view, or else all that was printed."""
        frames = self.output.split(HOME)
        whole = [frame for frame in frames if "q quits" in frame] or (frames if len(frames) == 1 else [""])
        return re.sub(CONTROL_SEQUENCE, "", whole[-1]).replace("\r", "")

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._its)[3] & termios.ECHO)

    def wait_for(self, text):
        return wait_for(lambda: text in (screen := self.screen) and screen)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def _set_size(self, lines, columns):
        fcntl.ioctl(self._its, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def resize(self, lines, columns):
        self._set_size(lines, columns)
        self.process.send_signal(signal.SIGWINCH)

    def exit_status(self):
        wait_for(lambda: self.output and self.process.poll() is not None)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._its)
