"""The package as users get it, and the commands and examples in the docs."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from gpumemd import __version__
from gpumemd.cli.serve import serve as serve_command
from harness import TOKEN, gpumemd, wait_for

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )


def test_version_and_help():
    assert gpumemd("--version").stdout == f"gpumemd {__version__}\n"
    assert all(name in gpumemd().stdout for name in ("serve", "run", "top", "incidents", "trim", "inject"))


def test_a_built_wheel_serves_outside_the_checkout(serve, scratch):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", scratch / "site", ROOT], check=True)
    daemon = serve("--demo", prefix=["env", "--chdir", "/"], env={"PYTHONPATH": str(scratch / "site")})
    daemon.wait_for_metric("gpu_up", 1, gpu=0)
    assert daemon.http.get("/").is_success
    assert daemon.samplers()[0].environ()["PYTHONPATH"].endswith(str(scratch / "site"))
    shipped = {path.relative_to(scratch / "site") for path in (scratch / "site").rglob("*")}
    assert {path.relative_to(ROOT) for path in ROOT.glob("gpumemd/web/static/**/*")} <= shipped


def test_every_flag_is_documented():
    text = (ROOT / "docs" / "daemon.md").read_text()
    assert [option.opts[0] for option in serve_command.params if f"`{option.opts[0]}`" not in text] == [
        "--simulator"
    ]


@pytest.mark.parametrize("page", ["library.md", "pools.md"])
def test_the_python_examples_run(page, daemon):
    for code in blocks(page, "python") or pytest.fail("no examples"):
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_shell_examples_run(serve, scratch):
    daemon = serve("--demo")
    wait_for(lambda: daemon.get("/v1/exited"), 60)
    env = os.environ | {"TOKEN": TOKEN, "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    script = "".join(code for page in ("api.md", "pools.md", "run.md") for code in blocks(page, "sh"))
    script = script.replace("localhost:9478", daemon.url)
    output = subprocess.check_output(
        ["bash", "-eo", "pipefail", "-c", script], env=env, cwd=scratch, text=True
    )
    assert all(text in output for text in ("train.py", "a neighbour", "watched", "hello"))
    assert "renderer" in {client["id"] for client in daemon.get("/v1/clients")}
