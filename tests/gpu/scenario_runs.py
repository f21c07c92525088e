"""Starts the scripts in scenarios/ under the real `gpumemd run --json`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from harness import GPUMEMD

SCENARIOS = Path(__file__).with_name("scenarios")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
BACKENDS = {"native": "", "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}


class Run:
    """A script's input ends at `finish`, which some wait for. With `flags=None` it runs without gpumemd."""

    def __init__(self, directory, name, script, *args, backend="native", flags=(), env=None, launcher=()):
        self._report, self._log = directory / f"{name}.json", directory / f"{name}.log"
        watcher = [] if flags is None else [*GPUMEMD, "run", "--json", self._report, *flags, "--"]
        settings = {"PYTORCH_CUDA_ALLOC_CONF": BACKENDS[backend], "OMP_NUM_THREADS": "1"}
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                [*watcher, sys.executable, *launcher, SCENARIOS / f"{script}.py", *args],
                env=os.environ | settings | {"GPUMEMD_SOCKET": str(directory / "socket")} | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        """Waits until the script says so, and returns its PID."""
        for line in self._process.stdout:
            if match := re.search(r"ready (\d+)", line):
                return int(match[1])
        raise AssertionError(self.log)

    def finish(self, last_input=""):
        output, _ = self._process.communicate(last_input)
        self.status = self._process.returncode
        self.printed = {name: int(number) for name, number in re.findall(r"^(\w+) (\d+)$", output, re.M)}
        self.report = json.loads(self._report.read_text()) if self._report.exists() else None
        assert "RuntimeWarning: gpumemd" not in self.log, self.log
        return self

    def stop(self):
        if self._process.returncode is None:
            self._process.terminate()
            self._process.wait()  # Its input stays open, or it would take that for its turn.
            self._process.communicate()

    @property
    def summary(self):
        return self.log[self.log.rfind("gpumemd: exit status") :]


def line_with(text, script):
    lines = (SCENARIOS / f"{script}.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)
