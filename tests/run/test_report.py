"""What `gpumemd run` reports of large trees, of failures and of its own blind spots."""

import json
import resource
import signal

import psutil
import pytest

from gpumemd.units import GIB, MIB
from harness import GPUMEMD, gpumemd, wait_for


@pytest.fixture
def run(job, scratch):
    def start(code, *flags, prefix=()):
        worker = job(code, prefix=[*prefix, *GPUMEMD, "run", "--json", scratch / "report", *flags])
        worker.command_pid = worker.value("__import__('os').getpid()")
        worker.report = lambda: (worker.finish(), json.loads((scratch / "report").read_text()))[1]
        return worker

    return start


def test_a_brief_command_has_a_host_peak(gpu, scratch):
    def report():
        gpumemd("run", "--json", scratch / "report", "--", "sleep", "0.03")
        return json.loads((scratch / "report").read_text())

    assert wait_for(lambda: [each["name"] for each in report()["processes"] if each["peak_host_bytes"]]) == [
        "sleep"
    ]


def test_a_tree_with_more_processes_than_descriptors(gpu, run):
    worker = run(
        """
        import os, resource
        crowd = [os.posix_spawnp("sleep", ["sleep", "100"], {}) for _ in range(150)]
        """,
        prefix=["prlimit", "--nofile=64:64"],
    )
    gpu.hold(worker.value("crowd[-1]"), 40 * GIB)
    assert worker.value("resource.getrlimit(resource.RLIMIT_NOFILE)") == [64, 64]
    crowd = worker.value("crowd")
    try:
        report = worker.report()
    finally:
        for pid in crowd:
            psutil.Process(pid).kill()
    assert (report["peak_gpu_bytes"], report["note"], report["simulated"]) == (40 * GIB, None, True)


@pytest.mark.parametrize("measure", ["estimate", "rss"])
def test_a_child_that_borrows_its_parents_memory_adds_nothing(measure, run):
    # Its exec waits at a FIFO, so it lives in the parent's memory for as long as we like.
    worker = run(f"import os, subprocess, tempfile; held = b'x' * {200 * MIB}", "--host", measure)
    worker.do("""
        os.mkfifo(gate := tempfile.mktemp())
        subprocess.Popen(["sh", "-c", 'sleep 0.6; : > "$0"; rm "$0"', gate])
        wait_at_gate = [(os.POSIX_SPAWN_OPEN, 9, gate, 0, 0)]
        os.waitpid(os.posix_spawnp("true", ["true"], {}, file_actions=wait_at_gate), 0)
    """)
    assert 200 * MIB < worker.report()["peak_host_bytes"] < 260 * MIB


def test_it_gives_the_verdict_with_no_daemon(node, gpu, run, capfd):
    gpu.hold(hog := node.start_process("python", "hog.py", uid=4321), 70 * GIB)
    worker = run("import gpumemd; client = gpumemd.register()")
    gpu.hold(worker.command_pid, 9 * GIB)
    worker.do(f"client.add_pool('arena', lambda: ({8 * GIB}, {7 * GIB}), gpu={gpu.uuid!r})")
    worker.do(f"client.report_oom({4 * GIB}, gpu={gpu.uuid!r}); sys.exit(1)")
    report = worker.report()
    [incident] = report["incidents"]
    assert (incident["cause"], incident["culprit_pid"], incident["fatal"]) == ("neighbor", hog, True)
    assert (report["oom_events"], report["peak_live_bytes"]) == (1, 7 * GIB)
    assert max(report["timeline"]["gpu_bytes"]) == 9 * GIB
    assert capfd.readouterr().err.endswith(f"{incident['verdict']}\n{incident['advice']}\n")


def test_a_failure_that_was_caught_does_not_read_like_a_crash(gpu, run, capfd):
    report = run("import gpumemd; gpumemd.register().report_oom(1 << 40)").report()
    assert [each["fatal"] for each in report["incidents"]] == [False]
    assert "1 allocation, and went on" in capfd.readouterr().err


def test_a_pool_that_cannot_be_read_is_in_the_summary(run, capfd):
    worker = run("import gpumemd; gpumemd.register().add_pool('arena', lambda: 1 / 0)")
    [problem] = worker.report()["problems"]
    assert "arena" in problem
    assert problem in capfd.readouterr().err


def test_a_killed_sampler_is_replaced_and_the_figure_says_that_it_may_be_short(gpu, run):
    worker = run("")

    def samplers():
        return {each for each in psutil.Process(worker.pid).children() if each.name() == "gpumemd-sampler"}

    [first] = samplers()
    first.kill()
    [second] = wait_for(lambda: samplers() - {first})
    gpu.hold(worker.command_pid, 3 * GIB)
    wait_for(lambda: second.num_ctx_switches().voluntary > 200)  # It sleeps once a tick, so it is watching.
    report = worker.report()
    assert (report["peak_gpu_bytes"], "may be short" in report["note"]) == (3 * GIB, True)


def test_in_a_container_on_a_proprietary_module_the_peak_is_unknown(node, gpu, run):
    (node.proc("self") / "ns").mkdir(parents=True)
    (node.proc("self") / "ns" / "pid").symlink_to("pid:[4026539999]")
    node.load_kernel_module("580.95.05", is_open=False)
    worker = run("import gpumemd")
    gpu.hold(worker.command_pid, GIB)  # A stranger on the host has the same number.
    memory, note = worker.value("[(usage := gpumemd.process_usage()).gpu_memory_bytes, usage.note]")
    report = worker.report()
    assert (report["peak_gpu_bytes"], memory, report["note"]) == (None, None, note)
    assert "host's PIDs" in note


def test_a_fatal_signal_is_named_and_helpers_share_a_row():
    large = 'import time; x = b"x" * (99 << 20); time.sleep(0.5)'
    script = f"for i in 1 2 3; do sleep 0.5 & done; python3 -c '{large}'; kill -SEGV $$"
    result = gpumemd(
        "run", "sh", "-c", script, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    )
    assert (result.returncode, "exit status 139 (SIGSEGV)" in result.stderr) == (-signal.SIGSEGV, True)
    assert result.stderr.count("sleep") == 1
