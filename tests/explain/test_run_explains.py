"""Explanations from `gpumemd run` and `gpumemd explain`, through the real agent and with no daemon."""

import json
import os
import pickle
import signal
import sys

import pytest
from standin_jobs import KEEPS_OUTPUTS, line_with, on_stand_in

from gpumemd.units import GIB, MIB
from harness import GPUMEMD, gpumemd, wait_for

SPIKES = """
    kept = Tensor(GIB)
    Tensor(int(sys.argv[1]) * GIB)  # The spike.
"""
LEAKS = """
    import os, threading, time
    history = [Tensor(GIB)]
    def leak():
        while True:
            history.append(Tensor(1 << 20))  # Leaks.
            time.sleep(0.02)
    threading.Thread(target=leak, daemon=True).start()
    print(os.getpid())
"""


@pytest.fixture
def run(gpu, scratch):
    def run_script(code, *flags, command=(sys.executable, "train.py")):
        (scratch / "train.py").write_text(source := on_stand_in(code, gpu))
        result = gpumemd("run", "--json", "report.json", *flags, *command, cwd=scratch)
        result.source, result.report = source, json.loads((scratch / "report.json").read_text())
        return result

    return run_script


@pytest.fixture
def leaky(gpu, job):
    worker = job(source := on_stand_in(LEAKS, gpu), prefix=[*GPUMEMD, "run"])
    worker.source, worker.command_pid = source, int(worker.output)
    wait_for(lambda: "no agent" not in gpumemd("explain", worker.command_pid).stderr)
    return worker


def test_the_explanation_and_its_advice_come_last_below_the_traceback(run):
    result = run(KEEPS_OUTPUTS + "    validate(20)")
    where = f"train.py:{line_with('# Fails', result.source)}"
    [incident] = result.report["incidents"]
    assert result.stderr.index("OutOfMemoryError") < result.stderr.index(incident["verdict"])
    assert result.stderr.splitlines()[-4:] == [
        f"train.py (PID {incident['pid']}) ran out of memory on GPU 0, at {where}, asking for 2.0 GiB.",
        "  parameters 1.0 GiB, other tensors 18.0",
        f"  18.0 GiB  secret_history, a list of 9 items, in validate ({where})",
        "`secret_history` keeps 9 tensors on the GPU. Keep only what you need, with .item() or .cpu().",
    ]
    assert (sum(incident["roles"].values()), incident["fatal"]) == (19 * GIB, True)
    assert incident["advice"].startswith("`secret_history`")


def test_a_job_that_catches_failures_keeps_its_memory_and_its_crash_is_explained_too(run):
    result = run(
        KEEPS_OUTPUTS
        + """
    for _ in range(20):
        try:
            validate(20)
        except RuntimeError:
            pass
        assert sys.modules["torch"].cuda.live == GIB
    other = [Tensor(GIB) for _ in range(15)]
    Tensor(5 * GIB)
    """
    )
    caught, fatal = result.report["incidents"]
    assert [(each["fatal"], each["count"]) for each in (caught, fatal)] == [(False, 20), (True, 1)]
    assert (caught["advice"].split()[0], fatal["advice"].split()[0]) == ("`secret_history`", "`other`")
    assert "secret_history" not in result.stderr


def test_what_the_failed_call_has_freed_since_counts_as_it_did_then(run):
    [incident] = run("""
        kept = Tensor(GIB)
        raise OutOfMemoryError("On device 0 it would exceed allowed memory. Currently allocated: 3.00 GiB")
    """).report["incidents"]
    assert (incident["roles"]["other_tensors_bytes"], incident["roles"]["unseen_bytes"]) == (GIB, 2 * GIB)


@pytest.mark.parametrize("report", ["", "gpumemd.register().report_oom(); time.sleep(1)"])
def test_any_other_framework_gets_its_line(run, report):
    result = run(f"""
        import gpumemd, time
        gpumemd.register(); {report}
        raise RuntimeError("Out of memory allocating 512 bytes (allocated so far: 0 bytes).")  # Here.
    """)
    assert f"at train.py:{line_with('# Here', result.source)}" in result.stderr


def test_a_fault_in_explaining_costs_only_the_explanation_and_is_told(run):
    result = run(KEEPS_OUTPUTS + "    del sys.modules['torch']._C.DisableTorchFunction; validate(20)")
    [incident] = result.report["incidents"]
    assert (incident["fatal"], "roles" in incident) == (True, False)
    assert "gpumemd: cannot explain a failed allocation" in result.stderr


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        (["--lines"], None),
        (["--lines", "--"], None),
        (["--lines", "--name", "train.py"], None),
        (["--lines", "peak.pickle"], "peak.pickle"),
        (["--lines", "env", "--"], "env"),
        (["--lines=peak"], "peak"),
    ],
)
def test_lines_tell_what_was_live_at_the_peak(run, scratch, flags, file):
    result = run(SPIKES, *flags, command=[sys.executable, "train.py", "5", "--lines"])
    assert "had 6.0 GiB live at its peak on GPU 0." in result.stderr
    assert f"  5.0 GiB  train.py:{line_with('The spike', result.source)}, 1 allocation" in result.stderr
    assert set(os.listdir(scratch)) - {"node", "report.json", "train.py"} == ({file} if file else set())
    if file:
        assert pickle.loads((scratch / file).read_bytes())["device_traces"][0]
        assert str(scratch / file) in result.stderr


def test_of_several_processes_the_highest_peak_gets_the_snapshots_name(run, scratch):
    both = f"{sys.executable} train.py 7; {sys.executable} train.py 3"
    report = run(SPIKES, "--lines", "peak.pickle", command=["sh", "-c", both]).report
    assert [each["gpus"][0]["peak"]["peak_bytes"] for each in report["lines"]] == [8 * GIB, 4 * GIB]
    assert [each["snapshot"] for each in report["lines"]] == [
        str(scratch / "peak.pickle"),
        str(scratch / f"peak.{report['lines'][1]['pid']}.pickle"),
    ]


def test_a_job_that_is_killed_has_told_its_lines_before(run):
    code = SPIKES + "    import os, time; time.sleep(5); os.kill(os.getpid(), 9)"
    result = run(code, "--lines", command=[sys.executable, "train.py", "5"])
    assert (result.returncode, "had 6.0 GiB live" in result.stderr) == (-signal.SIGKILL, True)


def test_lines_say_why_they_are_missing():
    assert "no process used PyTorch" in gpumemd("run", "--lines", "true").stderr
    refused = gpumemd("run", "--lines", "/nonexistent/peak", "--", "echo", "ran")
    assert (refused.returncode, refused.stdout, "cannot write" in refused.stderr) == (2, "", True)


def test_a_running_job_is_explained_and_a_recording_names_its_leak(leaky):
    assert "history, a list of" in gpumemd("explain", leaky.command_pid).stdout
    answer = json.loads(gpumemd("explain", leaky.command_pid, "--for", "2s", "--json").stdout)
    growth = answer["gpus"][0]["growth"]
    assert (answer["gpus"][0]["gpu"], growth["grown_bytes"] > 10 * MIB) == (0, True)
    assert growth["private"]["lines"][0]["where"]["line"] == line_with("# Leaks", leaky.source)
    assert growth["private"]["holders"][0]["name"] == "history"


@pytest.mark.parametrize("who_ends", ["caller", "job"])
def test_a_recording_ends_whoever_leaves(leaky, who_ends, job):
    def is_recording():
        return leaky.value("sys.modules['torch']._C._cuda_isHistoryEnabled()")

    seconds = "2s" if who_ends == "caller" else "5m"
    command = [*GPUMEMD, "explain", str(leaky.command_pid), "--for", seconds]
    caller = job(f"from subprocess import *; asking = Popen({command}, stderr=PIPE, text=True)")
    wait_for(is_recording)
    if who_ends == "caller":
        caller.do("asking.kill()")
        wait_for(lambda: not is_recording())
    else:
        assert "recorded already" in gpumemd("explain", leaky.command_pid, "--for", "1s").stderr
        assert leaky.finish() == 0
        assert "ended while it was being recorded" in caller.value("asking.communicate()[1]")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([os.getpid()], "no daemon listens"),
        ([1, "--for", "2h"], "not between 1s and 600s"),
        ([1, "--url", "localhost"], "--token-file"),
        (["train.py"], "PID"),
    ],
)
def test_what_cannot_be_explained_gets_one_line(arguments, cause):
    result = gpumemd("explain", *arguments)
    [line] = result.stderr.splitlines()
    assert (bool(result.returncode), cause in line) == (True, True)
