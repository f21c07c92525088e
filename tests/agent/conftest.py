import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gpumemd.injection import python_path
from report_listener import ReportListener


@pytest.fixture
def stalled_listener(scratch, cleanup):
    listener = ReportListener(scratch / "socket")
    cleanup.callback(listener.close)
    return listener


@pytest.fixture
def listener(stalled_listener):
    return stalled_listener.start()


@pytest.fixture
def run_script(scratch):
    """Runs a script with the agent injected, and with a stand-in for PyTorch."""

    def run(code, *arguments, status=0, python=sys.executable, **variables):
        (scratch / "job.py").write_text(textwrap.dedent(code))
        path = python_path({"PYTHONPATH": str(Path(__file__).with_name("stand_ins"))})
        result = subprocess.run(
            [python, scratch / "job.py", *arguments],
            env=os.environ | {"PYTHONPATH": path} | variables,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == status, result.stderr
        return result

    return run
