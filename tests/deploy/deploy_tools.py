"""Runs the real tools, in a network of the test's own."""

import contextlib
import ctypes
import json
import os
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
import yaml

from harness import is_gone, wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"
DAEMON_ADDRESS = "127.0.0.1:9478"

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def attempt(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def run(*command, **options):
    """What the command printed. It must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextlib.contextmanager
def running(*command):
    """A server and all that it starts. Its output is printed at the end, for a test that failed."""
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield process
        finally:
            family = [process, *process.children(recursive=True)] if process.poll() is None else []
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            wait_for(lambda: all(map(is_gone, family)))
            process.wait()
            log.seek(0)
            print(log.read()[-5000:])


@contextlib.contextmanager
def private_network():
    """Gives this thread and its children a network with only loopback, where the shipped ports are free."""
    with open("/proc/thread-self/ns/net") as original:
        assert _libc.unshare(_CLONE_NEWNET) == 0, f"this needs root: {os.strerror(ctypes.get_errno())}"
        try:
            run("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert _libc.setns(original.fileno(), _CLONE_NEWNET) == 0


def get(url, **options):
    """The response, or None while nothing listens there."""
    with contextlib.suppress(httpx.ConnectError):
        return httpx.get(url, trust_env=False, verify=False, timeout=30, **options)


def status(url, **options):
    response = get(url, **options)
    return response and response.status_code


def load(path):
    return yaml.safe_load(path.read_text())


def helm_template(values):
    arguments = ("template", "gpumemd", CHART, "--namespace=gpumemd", "--values=-")
    return attempt("helm", *arguments, input=json.dumps({"image": {"repository": "gpumemd"}} | values))


def render_chart(**values):
    """The chart's objects, by kind."""
    result = helm_template(values)
    assert result.returncode == 0, result.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}


def compose_services(*files):
    """The services as Compose itself understands them."""
    options = [f"--file={DEPLOY / 'compose' / name}" for name in files]
    return json.loads(run("docker-compose", *options, "config", "--format=json"))["services"]
