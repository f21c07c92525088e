import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from gpumemd.simulator import SIMULATOR_VARIABLE
from gpumemd.simulator.node import SimulatedNode
from harness import Daemon, Job, SocketClient

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background command with these two ignored, and every process of a test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@functools.cache
def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


NEEDS = {
    "gpu": (sys.executable, "-c", "import pynvml; pynvml.nvmlInit(); assert pynvml.nvmlDeviceGetCount()"),
    "root": (sys.executable, "-c", "import os; assert not os.getuid(); os.setuid(65534)"),
    "namespaces": ("unshare", "--pid", "--mount", "--fork", "--mount-proc", "true"),
    "chromium": ("chromium", "--version"),
    "promtool": ("promtool", "--version"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):  # One at a time: some fill the GPU, some read its totals.
            item.add_marker(pytest.mark.xdist_group("gpu"))


def pytest_runtest_setup(item):
    for need, probe in NEEDS.items():
        if item.get_closest_marker(need) and not succeeds(*probe):
            pytest.skip(f"needs {need}")


@pytest.fixture
def scratch():
    """A directory that other users can enter, with a path that is short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="gm-", dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture(autouse=True)
def own_places(scratch, monkeypatch):
    """No test meets a daemon that runs on this machine, or its records."""
    monkeypatch.setenv("GPUMEMD_STATE_DIR", str(scratch / "state"))
    monkeypatch.setenv("GPUMEMD_SOCKET", str(scratch / "socket"))


@pytest.fixture
def cleanup(scratch):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def node(scratch, monkeypatch):
    """A simulated node with no GPUs yet. Every daemon and sampler that the test starts reads it."""
    node = SimulatedNode(scratch / "node")
    monkeypatch.setenv(SIMULATOR_VARIABLE, str(node.directory))
    monkeypatch.setenv("GPUMEMD_CONTAINER_LOG_DIR", str(node.container_logs))
    return node


@pytest.fixture
def gpu(node):
    return node.add_gpu()


@pytest.fixture
def serve(scratch, cleanup):
    """Starts a daemon, which samples five times a second and must log no traceback."""

    def stop(daemon):
        daemon.stop()
        assert "Traceback" not in daemon.log, daemon.log

    def start(*flags, **options):
        daemon = Daemon(scratch, "--interval", "200ms", *flags, **options)
        cleanup.callback(stop, daemon)
        return daemon

    return start


@pytest.fixture
def daemon(gpu, serve):
    """A daemon on one simulated GPU. For a real GPU, call `serve()`."""
    return serve()


@pytest.fixture
def job(cleanup):
    def start(*args, **options):
        job = Job(*args, **options)
        cleanup.callback(job.finish)
        return job

    return start


@pytest.fixture
def connect(scratch, cleanup):
    return lambda: cleanup.enter_context(contextlib.closing(SocketClient(str(scratch / "socket"))))
