"""The TaskProlog and the profile.d script put the agent before a user's PYTHONPATH, and lose none of it."""

import sys

import pytest
from deploy_tools import DEPLOY, attempt, run

from harness import GPUMEMD


def after_prolog(env, shell):
    """Does with the prolog's output what slurmstepd does."""
    result = attempt(f"/usr/bin/{shell}", DEPLOY / "slurm" / "task-prolog", env=env)
    assert (result.returncode, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert all(line.startswith("export ") for line in lines)
    return env | dict(line.removeprefix("export ").split("=", 1) for line in lines)


def after_login(env, shell):
    script = DEPLOY / "profile.d" / "gpumemd.sh"
    result = attempt(f"/usr/bin/{shell}", "-euc", '. "$0"; /usr/bin/env -0', script, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return dict(entry.split("=", 1) for entry in result.stdout.split("\0")[:-1])


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Where the agent was copied to, and the path that `gpumemd inject` gave for it."""
    directory = tmp_path_factory.mktemp("the agent")
    return str(directory), run(*GPUMEMD, "inject", directory).strip().removeprefix("PYTHONPATH=")


@pytest.fixture(
    params=[(way, shell) for way in (after_prolog, after_login) for shell in ("sh", "bash", "zsh")],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def enter(request, agent):
    way, shell = request.param
    return lambda **env: way({"GPUMEMD_AGENT_DIR": agent[0]} | env, shell)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, "BOOT"),
        ("", "BOOT"),
        ("/my  code:/lib", "BOOT:/my  code:/lib"),
        (r"/a\n*$HOME'%s:", r"BOOT:/a\n*$HOME'%s:"),
        ("BOOT", "BOOT"),
        ("/lib:BOOT:/more", "/lib:BOOT:/more"),
        ("BOOT2", "BOOT:BOOT2"),
    ],
)
def test_the_users_path_is_kept(enter, agent, before, after):
    env = {} if before is None else {"PYTHONPATH": before.replace("BOOT", agent[1])}
    assert enter(**env)["PYTHONPATH"] == after.replace("BOOT", agent[1])


@pytest.mark.parametrize("env", [{"GPUMEMD_INJECT": "false"}, {"GPUMEMD_AGENT_DIR": "/not/installed"}])
def test_nothing_changes_for_a_user_who_opts_out_or_on_a_node_without_the_agent(enter, env):
    assert enter(PYTHONPATH="/lib", **env)["PYTHONPATH"] == "/lib"
    assert "PYTHONPATH" not in enter(**env)


def test_a_path_with_a_newline_is_not_cut(enter):
    assert enter(PYTHONPATH="/one\ntwo")["PYTHONPATH"].endswith("/one\ntwo")


def test_python_then_has_the_users_modules_and_with_a_gpu_library_the_agent(enter, scratch):
    (scratch / "pycuda.py").touch()
    env = enter(PYTHONPATH=str(scratch), GPUMEMD_SOCKET=str(scratch / "socket"))
    has_agent = "print('gpumemd.agent' in sys.modules)"
    code = f"import sys; {has_agent}; import pycuda; {has_agent}"
    assert run(sys.executable, "-c", code, env=env) == "False\nTrue\n"
