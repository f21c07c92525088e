"""Failures and endings, as they leave real processes."""

import signal
import textwrap

import pytest

from gpumemd.units import MIB
from report_listener import failures_in

START = "import atexit, os, sys, torch; torch.cuda.hold(900, 800); atexit.register(torch.cuda.hold, 0, 0)\n"
CAUGHT = "try: torch.cuda.fail(10)\nexcept RuntimeError: "


def test_a_fatal_failure_is_sent_again_with_the_figures_of_its_moment(run_script, listener):
    code = (
        f"{START}{CAUGHT}torch.cuda.hold(950, 940)\ntry: torch.cuda.fail(20)\nfinally: torch.cuda.hold(1, 1)"
    )
    run_script(code, status=1, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    reports = listener.all()
    probe, seen, fatal = failures_in(reports)
    assert [each["pools"][0]["used_bytes"] for each in (probe, seen)] == [800, 940]
    assert fatal | {"count": 1} == seen | {"fatal": True, "counted": True}
    assert "fatal" not in probe | seen
    assert (seen["requested_bytes"], seen["free_bytes"]) == (20 * MIB, 77)
    assert (seen["framework"], seen["allocator"]) == ("pytorch", "expandable_segments")
    assert [report["at"] for report in reports if "ooms" in report] == [probe["at"], seen["at"], seen["at"]]
    assert reports[-1]["ending"] == {"status": 1}


@pytest.mark.parametrize(
    ("code", "status", "ending", "fatal"),
    [
        (CAUGHT + "pass", 0, {}, None),
        (CAUGHT + "pass\nsys.exit(3)", 3, {}, None),
        (CAUGHT + "sys.last_value = sys.exc_info()[1]; sys.ps1 = ''", 0, {}, None),
        (CAUGHT + "raise ValueError('too big')", 1, {"status": 1}, "again"),
        (CAUGHT + "error = sys.exc_info()[1]\nraise ValueError from error", 1, {"status": 1}, "again"),
        (CAUGHT + "raise ValueError from None", 1, {"status": 1, "other_error": True}, None),
        (CAUGHT + "{}['bug in the fallback']", 1, {"status": 1, "other_error": True}, None),
        (CAUGHT + "raise KeyboardInterrupt", -signal.SIGINT, {"status": 130, "other_error": True}, None),
        (CAUGHT + "pass\nraise RuntimeError('CUDA error: out of memory')", 1, {"status": 1}, "new"),
    ],
)
def test_how_a_job_ends(code, status, ending, fatal, run_script, listener):
    run_script(START + code, status=status)
    reports = listener.all()
    _, *rest = failures_in(reports)
    assert reports[-1]["ending"] == ending
    assert ["again" if each.get("counted") else "new" for each in rest] == [fatal] * bool(fatal)
    assert all(each["fatal"] and each["pools"][0]["used_bytes"] == 800 for each in rest)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_tells_its_last_peak_and_its_end(method, run_script, listener):
    code = """
        import multiprocessing, sys, torch
        def succeed(): torch.cuda.hold(99, 99); torch.cuda.hold(1, 1)
        def fail(): torch.cuda.hold(5, 5); torch.cuda.fail(10)
        def fail_as_under_torch_spawn():
            try: fail()
            except Exception: sys.exit(4)
        if __name__ == "__main__":
            for work in (succeed, fail, fail_as_under_torch_spawn):
                child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
                child.start(); child.join()
    """
    run_script(code, method)
    reports = listener.all()
    ends = {
        (each["ending"]["status"], each["pools"][0]["used_peak_bytes"])
        for each in reports
        if "ending" in each
    }
    assert ends == {(0, 99), (1, 5), (4, 5)}
    assert [each.get("fatal") for each in failures_in(reports)] == [None, True] * 2


def test_a_job_whose_threads_outlive_its_main_one_has_not_ended(run_script, listener):
    code = """
        import threading
        def work(): threading.main_thread().join(); torch.cuda.fail(10)
        threading.Thread(target=work).start()
    """
    run_script(START + textwrap.dedent(code))
    *earlier, last = listener.all()
    assert [each.get("fatal") for each in failures_in(earlier)] == [None]
    assert (any("ending" in each for each in earlier), last["ending"]) == (False, {})


def test_a_fatal_error_is_reported_though_the_agent_never_started(run_script, listener):
    result = run_script("raise RuntimeError('CUDA failure 2: out of memory')", status=1)
    [failure] = failures_in(listener.all())
    assert (failure["fatal"], failure["outside_pool"], "gpumemd" in result.stderr) == (True, True, False)


def test_pytorch_2_0_gets_no_observer_and_its_fatal_failure_is_reported(run_script, listener):
    run_script(START + "torch.cuda.fail(10)", status=1, TORCH_VERSION="2.0.1+cu118")
    [failure] = failures_in(listener.all())
    assert (failure["fatal"], "counted" in failure, failure["requested_bytes"]) == (True, False, 10 * MIB)


def test_a_reset_loses_no_peak(run_script, listener):
    code = "torch.cuda.hold(5000, 4000); torch.cuda.hold(9, 8); torch.cuda.reset_peak_memory_stats()\n"
    result = run_script(START + code + "print(torch._C.sizes['allocated_bytes']['peak'])")
    [pool] = listener.all()[-1]["pools"]
    assert (pool["used_peak_bytes"], pool["reserved_peak_bytes"], result.stdout) == (4000, 5000, "8\n")


def test_jax_is_read_before_its_exit_handler_runs(run_script, listener):
    pytest.importorskip("jax")
    code = """
        import gpumemd
        client = gpumemd.register()
        from jax._src import xla_bridge
        import jax
        jax.devices("cpu")
        client.add_pool("jax", lambda: (8, len(xla_bridge._backends)))
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 64 bytes.")
    """
    run_script(code, status=1, JAX_PLATFORMS="cpu")
    [failure] = failures_in(listener.all())
    assert (failure["framework"], failure["requested_bytes"], failure["pools"][0]["used_bytes"]) == (
        "jax",
        64,
        1,
    )


def test_problems_name_the_error_but_do_not_quote_it(run_script, listener):
    code = """
        import gpumemd
        def read(): raise SystemExit("secret")
        torch.cuda.memory_stats_as_nested_dict = {}.__getitem__
        gpumemd.register().add_pool("mine", read)
    """
    run_script(START + textwrap.dedent(code))
    assert listener.all()[-1]["problems"] == [
        "adapter pytorch raised KeyError",
        "pool mine raised SystemExit",
    ]


@pytest.mark.parametrize("letter", ["\x01", "\U0001f600"])
def test_the_largest_report_arrives_through_a_smaller_buffer(letter, run_script, listener):
    code = f"""
        import gpumemd, gpumemd.agent.link, os
        gpumemd.agent.link.MOST_REPORT_BYTES = 32768
        client, letter, gpu = gpumemd.register({letter!a} * 200), {letter!a}, "GPU-" + '"' * 93
        for number in range(128):
            client.add_pool(letter * 200, lambda: (2**53, 2**53), gpu=gpu + str(number), within=letter * 200)
        client.report_oom(2**53, gpu=gpu)
    """
    run_script(code)
    reports = listener.all()
    assert (len(reports[-1]["pools"]), "ending" in reports[-1], len(failures_in(reports))) == (128, True, 1)


def test_a_stalled_daemon_later_gets_every_failure_and_the_peak(run_script, stalled_listener):
    code = """
        import gpumemd
        client, state = gpumemd.register(), [8, 5]
        for number in range(20):
            client.add_pool("x" * 150 + str(number), lambda: state)
        for number in range(300):
            state[:] = (99, 99) if number == 90 else (8, 5)
            client.report_oom(1)
        raise RuntimeError("CUDA error: out of memory")
    """
    run_script(code, status=1)
    reports = stalled_listener.start().all()
    *caught, fatal = failures_in(reports)
    assert (sum(each["count"] for each in caught), fatal["fatal"]) == (300, True)
    assert 99 in {
        each["pools"][0].get("used_peak_bytes", each["pools"][0]["used_bytes"])
        for each in reports
        if each["pools"]
    }


def test_calls_survive_interrupts_and_calls_from_signal_handlers(run_script, listener):
    code = """
        import gpumemd, signal
        def calls():
            client = gpumemd.register()
            client.add_pool("p", lambda: (8, 5)); client.report_oom(1); client.remove_pool("p")
        def interrupt(*_):
            calls()
            raise KeyboardInterrupt
        calls()
        signal.signal(signal.SIGALRM, interrupt)
        for number in range(1, 300):
            try:
                signal.setitimer(signal.ITIMER_REAL, number * 1e-6)
                while True: calls()
            except KeyboardInterrupt: pass
        gpumemd.register().add_pool("last", lambda: (8, 5))
        print(len(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
    """
    result = run_script(code)
    assert (result.stdout, result.stderr) == ("0\n", "")
    assert listener.all()[-1]["pools"][-1]["name"] == "last"
