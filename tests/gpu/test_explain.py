"""Explanations of unchanged scripts on a real GPU. Each script keeps to 3 GiB, so they run side by side."""

import importlib.util
import json
import os
import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenario_runs import BACKENDS, Run, line_with

from gpumemd.units import MIB
from harness import gpumemd, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

NEEDS = {"with_trainer": "transformers", "with_lightning": "lightning", "with_jax": "jax"}
ADVICE = {
    "batch": r"about 1/\d+ of this batch",
    "backward": r"about 1/\d+ of this batch",
    "optimizer": "No batch size helps. Use an optimizer",
    "outputs": r"history` keeps \d+ (tensors|arrays)",
    "graphs": r"history` keeps \d+ results with their autograd graphs",
    "eval": r"Run the evaluation under torch.no_grad",
}
MISTAKES = [
    *((script, mistake, "native") for script in ("with_trainer", "with_lightning") for mistake in ADVICE),
    *(("with_jax", mistake, "native") for mistake in ("batch", "outputs")),
    *(("plain_loop", mistake, backend) for backend in BACKENDS for mistake in ADVICE),
]
PHASES = {"batch": "forward", "eval": "forward", "backward": "backward", "optimizer": "optimizer_step"}


def fail_then_follow_the_advice(directory, script, mistake, backend):
    name = f"{script}-{mistake}-{backend}"
    first = Run(directory, name, script, mistake, backend=backend).finish()
    assert first.status == 1, first.log
    share = re.search(r"1/(\d+) of this batch", first.report["incidents"][-1].get("advice", ""))
    fix = ("--divide-batch", share[1]) if share and mistake != "eval" else ("--fix",)
    return first, Run(directory, f"{name}-fixed", script, mistake, *fix, backend=backend).finish()


def find_batch_size(directory):
    return [Run(directory, f"finder-{flags}", "batch_finder", flags=flags).finish() for flags in (None, ())]


def explain_live(directory, script, backend, own_recording=False):
    """Explains it sixteen times, and records it once."""
    name = f"live-{script}-{backend}-{own_recording}"
    run = Run(directory, name, script, *["own"] * own_recording, backend=backend)
    try:
        pid = run.ready()
        wait_for(lambda: "GPU 0" in gpumemd("explain", pid).stdout)
        with ThreadPoolExecutor(4) as pool:
            looks = list(
                pool.map(lambda _: gpumemd("explain", pid, "--json"), range(16 if "graph" in script else 1))
            )
        answers = [*looks, gpumemd("explain", pid, "--for", "3s", "--json")]
    finally:
        run.finish()
    assert (run.status, "".join(answer.stderr for answer in answers)) == (0, ""), run.log
    *run.looks, run.recorded = (json.loads(answer.stdout)["gpus"][0] for answer in answers)
    return run


def look_all_the_time(directory):
    return Run(directory, "looks", "looked_at_all_the_time", flags=None).finish()


def record_lines(directory, backend):
    flags = ["--lines", directory / f"{backend}.pickle"]
    run = Run(directory, f"lines-{backend}", "slow_leak", backend=backend, flags=flags)
    run.ready()
    time.sleep(4)  # The early peak drops out of the trace.
    return run.finish()


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Starts the scripts of all selected tests. A test's `task` is a function, and its arguments."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    directory = tmp_path_factory.mktemp("explain")
    ours = (item for item in request.session.items if item.module is request.module)
    tasks = [item.callspec.params["task"] for item in ours]
    with ThreadPoolExecutor(min(os.cpu_count(), 16)) as pool:
        yield {task: pool.submit(task[0], directory, *task[1:]) for task in tasks}


def for_tasks(function, arguments):
    ids = ["-".join(map(str, each)) for each in arguments]
    return pytest.mark.parametrize("task", [(function, *each) for each in arguments], ids=ids)


@for_tasks(fail_then_follow_the_advice, MISTAKES)
def test_a_mistake_is_explained_and_the_advice_makes_the_job_run(runs, task):
    _, script, mistake, _ = task
    if not importlib.util.find_spec(NEEDS.get(script, "torch")):
        pytest.skip(f"needs {NEEDS[script]}")
    first, second = runs[task].result()
    print(first.summary)
    incident = first.report["incidents"][-1]
    explanation, roles = incident["explanation"], incident["roles"]
    assert incident["fatal"]
    assert re.search(ADVICE[mistake], incident["advice"], re.IGNORECASE)
    assert first.log.endswith(incident["advice"] + "\n")
    assert explanation["private"]["where"]["file"] == f"{script}.py"
    assert second.status == 0, second.log
    if script == "with_jax":
        assert explanation["private"]["lines"][0]["where"]["file"] == "with_jax.py"
        return
    training, weights = explanation["training"], first.printed["weights"]
    assert roles["parameters_bytes"] == pytest.approx(weights, rel=0.02)
    assert training["full_gradients_bytes"] == pytest.approx(weights, rel=0.02)
    if mistake != "eval":
        assert training["full_optimizer_bytes"] == pytest.approx(2 * weights, rel=0.02)
    if mistake in ("outputs", "graphs"):
        assert roles["optimizer_bytes"] == pytest.approx(2 * weights, rel=0.02)
    if mistake == "optimizer":
        assert roles["gradients_bytes"] == pytest.approx(weights, rel=0.02)
    if mistake in PHASES:
        assert explanation["phase"] == PHASES[mistake]


@for_tasks(find_batch_size, [()])
def test_a_batch_size_finder_ends_at_the_same_size_and_its_last_failure_is_explained(runs, task):
    alone, watched = runs[task].result()
    print(alone.printed, watched.summary)
    assert watched.printed == alone.printed
    assert alone.printed["largest"] > 1000
    caught, fatal = watched.report["incidents"]
    assert (caught["fatal"], caught["count"] > 200, fatal["fatal"]) == (False, True, True)
    assert fatal["explanation"]["private"]["where"]["line"] == line_with("1 << 40", "batch_finder")


@for_tasks(explain_live, [("graph_captures", backend) for backend in BACKENDS])
def test_graph_captures_survive_explanations_in_a_loop_and_a_recording(runs, task):
    in_graphs = [look["explanation"]["roles"]["cuda_graphs_bytes"] for look in runs[task].result().looks]
    assert max(in_graphs) >= 16 * MIB or "async" in task


@for_tasks(explain_live, [("slow_leak", backend) for backend in BACKENDS])
def test_a_recording_names_the_leak_and_ends(runs, task):
    run = runs[task].result()
    print(run.recorded)
    grown = run.recorded["growth"]["private"]
    assert grown["holders"][0]["name"] == "history"
    if "async" not in task:
        assert grown["lines"][0]["where"]["line"] == line_with("history.append", "slow_leak")
        assert run.printed["recording"] == 0


@for_tasks(explain_live, [("slow_leak", "native", True)])
def test_a_jobs_own_recording_is_left_on(runs, task):
    run = runs[task].result()
    assert run.printed["recording"] == 1
    assert run.recorded["growth"]["private"]["holders"][0]["name"] == "history"


@for_tasks(record_lines, [("native",), ("expandable",)])
def test_the_lines_add_up_to_an_early_peak(runs, task):
    run = runs[task].result()
    print(run.summary, run.printed)
    [process] = run.report["lines"]
    lines = process["gpus"][0]["peak"]["private"]["lines"]
    assert sum(line["size_bytes"] for line in lines) == pytest.approx(run.printed["peak"], rel=0.01)
    assert lines[0]["where"]["line"] == line_with("spike =", "slow_leak")
    viewer = pytest.importorskip("torch.cuda._memory_viz")
    with open(process["snapshot"], "rb") as file:
        assert "<html" in viewer.trace_plot(pickle.load(file))


@for_tasks(look_all_the_time, [()])
def test_a_job_that_drops_its_gradients_survives_a_look_at_any_moment(runs, task):
    run = runs[task].result()
    assert run.status == 0, run.log
    assert run.printed["with_gradients"] > 10
