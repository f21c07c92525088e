"""`gpumemd run` and `gpumemd inject`."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from gpumemd.units import GIB, MIB
from harness import GPUMEMD, gpumemd

RUN = [*GPUMEMD, "run"]
ADD_POOL = "import gpumemd; gpumemd.register().add_pool('arena', lambda: (8, 5))"


def test_input_output_and_status_pass_through():
    result = gpumemd("run", "--", "sh", "-c", "cat; echo oops >&2; exit 3", input="hello")
    assert (result.returncode, result.stdout) == (3, "hello")
    assert result.stderr.startswith("oops\ngpumemd: exit status 3")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command_and_its_death_is_ours(number, job):
    worker = job(prefix=RUN)
    worker.process.send_signal(number)
    assert worker.process.wait(30) == -number


def test_ctrl_c_reaches_the_command_once():
    code = (
        "import signal, time; hits = []; signal.signal(2, lambda *_: hits.append(1)); print(flush=True)\n"
        "while not hits: time.sleep(0.01)\n"
        "time.sleep(0.5); raise SystemExit(40 + len(hits))"
    )
    terminal, device = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *RUN, sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=device, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        os.write(terminal, b"\x03")
        assert process.wait(30) == 41
    os.close(terminal)
    os.close(device)


def test_the_command_gets_the_signals_that_it_would_have_had():
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    under_run, alone = gpumemd("run", *show).stdout, subprocess.check_output(show, text=True)
    for mask, plain in zip(under_run.split()[1::2], alone.split()[1::2], strict=True):
        assert int(mask, 16) & 0x7FFFFFFF == int(plain, 16) & 0x7FFFFFFF  # The next two are glibc's own.


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["no-such-program"], 127, "No such file"),
        (["/etc/passwd"], 126, "Permission denied"),
        (["--json", "/nonexistent/report", "echo", "ran"], 2, "cannot write"),
        ([], 2, "COMMAND"),
    ],
)
def test_what_cannot_run_gets_one_line(arguments, status, cause):
    result = gpumemd("run", *arguments)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout, cause in line) == (status, "", True)


def test_the_report_covers_the_whole_tree_with_no_daemon(node, gpu, job, scratch, capfd):
    gpu.hold(node.start_process("stranger"), 20 * GIB)
    child = f"{ADD_POOL}; held = b'x' * {100 * MIB}; import os; print(os.getpid(), flush=True); input()"
    worker = job(
        f"""
        import os, subprocess, sys, time
        held = b'x' * {100 * MIB}
        orphaning = ["sh", "-c", 'exec 3<&0; "$@" <&3 &', "-", sys.executable, "-c", {child!r}]
        shell = subprocess.Popen(orphaning, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        print(os.getpid(), int(shell.stdout.readline()))
        """,
        prefix=[*RUN, "--json", scratch / "report"],
    )
    parent, orphan = map(int, worker.output.split())
    gpu.hold(parent, GIB)
    gpu.hold(orphan, 2 * GIB)
    worker.do("time.sleep(0.5); shell.communicate(b'\\n')")
    assert worker.finish() == 0
    report = json.loads((scratch / "report").read_text())
    assert (report["peak_gpu_bytes"], report["gpus"][0]["device_peak_bytes"]) == (3 * GIB, 23 * GIB)
    assert 200 * MIB < report["peak_host_bytes"] < 300 * MIB
    largest = report["processes"][0]
    assert (largest["pid"], largest["peak_gpu_bytes"], largest["pools"][0]["peak_used_bytes"]) == (
        orphan,
        2 * GIB,
        5,
    )
    text = capfd.readouterr().err
    assert "peak GPU memory   3.0 GiB" in text
    assert "pool arena on the host: peak 5 B live, 8 B reserved" in text


def test_it_runs_what_a_shell_would_and_adds_only_its_own_variables(scratch):
    (scratch / "script").write_text('env | cut -d= -f1; echo "$1"')
    (scratch / "script").chmod(0o755)
    printed = gpumemd("run", scratch / "script", "a b", env={"PATH": os.environ["PATH"]}).stdout.splitlines()
    assert set(printed) - {"PWD", "SHLVL", "_"} == {"PATH", "PYTHONPATH", "GPUMEMD_RUN_SOCKETS", "a b"}


def test_the_printed_path_keeps_the_users_own():
    assert gpumemd("inject", env=os.environ | {"PYTHONPATH": "/mine"}).stdout.endswith(":/mine\n")


def test_registering_keeps_the_permission_to_trim_that_run_gave(daemon, job):
    job(ADD_POOL, prefix=[*RUN, "--allow-trim"])
    daemon.wait_for_metric("pool_used_bytes", 5)
    assert daemon.get("/v1/clients")[0]["allow_trim"]


def test_a_hung_gpu_does_not_keep_the_command_from_running(gpu):
    gpu.fail("hang")
    result = gpumemd("run", "echo", "ran")
    assert (result.returncode, result.stdout, "NVML hung" in result.stderr) == (0, "ran\n", True)
