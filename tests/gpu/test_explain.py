"""Explanations of unchanged scripts on a real GPU. Each script keeps to 3 GiB, so they run side by side."""

import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from gpumemd.accounting.explained_advice import advise
from gpumemd.cli import explanation_text
from gpumemd.explanation import Explanation, PeakByLine, RecordedGrowth
from gpumemd.units import GIB, MIB

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

HERE = Path(__file__).parent
LIMIT = 3 * GIB
BACKENDS = {"native": "", "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}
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
LOOKS = {
    "finder": (None, "batch_finder", "native"),
    "watched finder": ("failure", "batch_finder", "native"),
    **{f"captures {backend}": ("loop", "graph_captures", backend) for backend in BACKENDS},
    "captures recorded": ("growth", "graph_captures", "native"),
    **{f"growth {backend}": ("growth", "slow_leak", backend) for backend in BACKENDS},
    "own recording": ("growth", "slow_leak", "native", "own"),
    **{f"lines {backend}": ("lines", "slow_leak", backend) for backend in ("native", "expandable")},
}


def run(directory, mode, script, backend, *args):
    result = directory / "-".join((str(mode), script, backend, *args))
    driver = [HERE / "explain_driver.py", result, mode] if mode else []
    done = subprocess.run(
        [sys.executable, *driver, HERE / "scenarios" / f"{script}.py", *args],
        env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": BACKENDS[backend], "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    printed = {
        name: int(n) for name, n in re.findall(r"(weights|largest|left|peak|recording) (\d+)", done.stdout)
    }
    saved = {"failed": False, **json.loads(result.read_text())} if result.exists() else {"failed": None}
    return SimpleNamespace(**saved, printed=printed, log=done.stderr[-1500:], path=result)


def fail_then_follow_the_advice(directory, script, mistake, backend):
    first = run(directory, "failure", script, backend, mistake)
    assert first.failed, first.log
    explanation = TypeAdapter(Explanation).validate_python(first.explanation)
    advice = advise(explanation, first.requested, LIMIT)
    text = advice.private if advice else ""
    share = re.search(r"1/(\d+) of this batch", text)
    fix = ("--divide-batch", share[1]) if share else ("--fix",)
    return first, explanation, text, run(directory, "failure", script, backend, mistake, *fix)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Starts the scripts of all selected tests."""
    pytest.importorskip("torch")
    directory = tmp_path_factory.mktemp("explain")
    chosen = [getattr(item, "callspec", None) for item in request.session.items]
    cases = [spec.params["mistaken"] for spec in chosen if spec and "mistaken" in spec.params]
    with ThreadPoolExecutor(min(os.cpu_count(), 15)) as pool:
        yield {
            **{case: pool.submit(fail_then_follow_the_advice, directory, *case) for case in cases},
            **{name: pool.submit(run, directory, *how) for name, how in LOOKS.items()},
        }


def finished(runs, name):
    result = runs[name].result()
    assert result.failed is False, result.log
    return result


def line_with(text, script):
    lines = (HERE / "scenarios" / f"{script}.py").read_text().splitlines()
    return f"{script}.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.parametrize("mistaken", MISTAKES, ids="-".join)
def test_a_mistake_is_explained_and_the_advice_makes_the_job_run(runs, mistaken):
    script, mistake, _ = mistaken
    if not importlib.util.find_spec(NEEDS.get(script, "torch")):
        pytest.skip(f"needs {NEEDS[script]}")
    first, explanation, advice, second = runs[mistaken].result()
    print(*explanation_text.failure_lines(script, "GPU 0", explanation, first.requested, advice), sep="\n")
    print(f"held for {max(first.pauses):.3f} s")
    assert re.search(ADVICE[mistake], advice, re.IGNORECASE)
    assert explanation.private.where.file == f"{script}.py"
    assert second.failed is False, second.log
    if script == "with_jax":
        assert explanation.private.lines[0].where.file == "with_jax.py"
        return
    roles, training, weights = explanation.roles, explanation.training, first.printed["weights"]
    assert roles.parameters_bytes == pytest.approx(weights, rel=0.02)
    assert training.full_gradients_bytes == pytest.approx(weights, rel=0.02)
    if mistake != "eval":
        assert training.full_optimizer_bytes == pytest.approx(2 * weights, rel=0.02)
    if mistake in ("outputs", "graphs"):
        assert roles.optimizer_bytes == pytest.approx(2 * weights, rel=0.02)
    if mistake == "optimizer":
        assert roles.gradients_bytes == pytest.approx(weights, rel=0.02)
    phases = {"batch": "forward", "eval": "forward", "backward": "backward", "optimizer": "optimizer_step"}
    assert explanation.phase == phases.get(mistake, explanation.phase)


def test_a_batch_size_finder_ends_at_the_same_size_and_its_last_failure_is_explained(runs):
    alone, watched = runs["finder"].result(), runs["watched finder"].result()
    print(f"{len(watched.pauses)} failures: {sum(watched.pauses[:-1]):.3f} of {watched.seconds:.1f} s")
    assert watched.printed == alone.printed
    assert alone.printed["largest"] > 1000
    assert watched.explanation["private"]["where"]["file"] == "batch_finder.py"


@pytest.mark.parametrize("backend", BACKENDS)
def test_graph_captures_survive_explanations_in_a_loop(runs, backend):
    result = finished(runs, f"captures {backend}")
    print(f"{len(result.looks)} looks, the longest {max(result.pauses):.3f} s")
    assert len(result.looks) > 10
    if backend != "async":
        assert max(found["roles"]["cuda_graphs_bytes"] for _, found in result.looks) >= 16 * MIB


def test_graph_captures_survive_a_recording(runs):
    assert finished(runs, "captures recorded").growth


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_recording_names_the_leak_and_ends(runs, backend):
    result = finished(runs, f"growth {backend}")
    growth = TypeAdapter(RecordedGrowth).validate_python(result.growth[0][1])
    print(*explanation_text.growth_lines("slow_leak.py", "GPU 0", growth), sep="\n")
    assert growth.private.holders[0].name == "history"
    if backend != "async":
        assert str(growth.private.lines[0].where) == line_with("history.append", "slow_leak")
        assert result.printed["recording"] == 0


def test_a_jobs_own_recording_is_left_on(runs):
    result = finished(runs, "own recording")
    assert result.printed["recording"] == 1
    assert result.growth[0][1]["private"]["holders"][0]["name"] == "history"


@pytest.mark.parametrize("backend", ["native", "expandable"])
def test_the_lines_add_up_to_an_early_peak(runs, backend):
    result = finished(runs, f"lines {backend}")
    peak = TypeAdapter(PeakByLine).validate_python(result.peak[0][1])
    print(
        *explanation_text.peak_lines("slow_leak.py", "GPU 0", peak), f"{max(result.pauses):.3f} s", sep="\n"
    )
    assert sum(line.size_bytes for line in peak.private.lines) == pytest.approx(
        result.printed["peak"], rel=0.01
    )
    assert str(peak.private.lines[0].where) == line_with("spike =", "slow_leak")
    viewer = pytest.importorskip("torch.cuda._memory_viz")
    assert "<html" in viewer.trace_plot(pickle.loads(Path(f"{result.path}.pickle").read_bytes()))
