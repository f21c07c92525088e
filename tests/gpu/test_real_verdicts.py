"""The cause, and whether it was fatal, for unchanged scripts that fill a real GPU.

They need the whole card, and so take turns. All start at once, since imports take most of their time.
"""

import contextlib
import importlib.util
from types import SimpleNamespace

import pytest
from scenario_runs import TORCHRUN, Run

from harness import Daemon, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(180)]

OWN = {"own_growth", "too_large"}
SMALL_FRACTION = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1"}
SCRIPTS = {
    "finder": (["whole_card", "finder"], {}),
    "finder_then_crash": (["whole_card", "finder_then_crash"], {}),
    "kept_outputs": (["train"], {}),
    "leak": (["whole_card", "leak"], {}),
    "raw_allocations": (["whole_card", "raw_allocations"], {}),
    "graph_pools": (["whole_card", "graph_pools"], {}),
    "ranks": (["whole_card", "ranks"], {"launcher": TORCHRUN}),
    "jax_preallocated": (["jax_arrays"], {"env": {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}}),
    "jax_small_fraction": (["jax_arrays"], {"env": SMALL_FRACTION}),
    "growing_lengths": (["growing_lengths"], {}),
    "growing_lengths_cured": (["growing_lengths"], {"backend": "expandable"}),
}
# The causes that are right and `fatal`, for each incident; and words of the last one's verdict or advice.
EXPECTED = {
    "finder": ([(OWN, False)], ""),
    "finder_then_crash": ([(OWN, False), (OWN, True)], "of this batch would fit"),
    "kept_outputs": ([({"own_growth", "leak"}, True)], "`history` keeps"),
    "leak": ([({"leak"}, True)], "`history` keeps"),
    "raw_allocations": ([({"outside_pools"}, True)], "in no pool"),
    "graph_pools": ([({"own_growth"}, True)], "in CUDA graphs"),
    "ranks": ([({"own_growth"}, True)], "in its other processes"),
    "jax_preallocated": ([({"own_limit"}, True)], "`arrays` keeps"),
    "jax_small_fraction": ([({"own_limit"}, True)], "XLA_PYTHON_CLIENT_MEM_FRACTION"),
}
NEIGHBOR = """
    import ctypes
    from benchmarks.cuda_load import Context
    cuda, free, total = Context(), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    cuda.allocate(free.value - {left})
"""


@pytest.fixture(scope="module")
def card(request, tmp_path_factory):
    for package in ("torch", "jax", "transformers"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    directory = tmp_path_factory.mktemp("verdicts")
    with contextlib.ExitStack() as stack:
        daemon = Daemon(directory)
        stack.callback(daemon.stop)
        selected = " ".join(item.name for item in request.session.items if item.module is request.module)
        runs = {
            name: Run(directory, name, *words, **options)
            for name, (words, options) in SCRIPTS.items()
            if name.removesuffix("_cured") in selected
        }
        for run in runs.values():
            stack.callback(run.stop)
        yield SimpleNamespace(directory=directory, daemon=daemon, runs=runs)


def check(card, run, expected, words):
    """`run` by itself and the daemon must both be right."""
    print(run.summary)
    incidents = run.report["incidents"]
    assert incidents, run.log

    def settled():
        served = card.daemon.get("/v1/incidents", pid=incidents[0]["pid"])[::-1]
        return len(served) >= len(expected) and all("fatal" in each for each in served) and served

    for source, found in (("run", incidents), ("daemon", wait_for(settled, 10))):
        got = [(each["cause"], each.get("fatal")) for each in found]
        print(f"{source}: expected {expected}, got {got}")
        assert [fatal for _, fatal in got] == [fatal for _, fatal in expected]
        assert all(cause in right for (cause, _), (right, _) in zip(got, expected, strict=True))
    assert words in f"{incidents[-1]['verdict']} {incidents[-1].get('advice')}"


@pytest.mark.parametrize(("name", "left"), [("steady_neighbor", 8 << 30), ("full_card", 64 << 20)])
def test_beside_a_neighbour_that_was_there_before(card, job, name, left):
    neighbor = job(NEIGHBOR.format(left=left))
    run = Run(card.directory, name, "whole_card", "train").finish()
    check(card, run, [({"neighbor"}, True)], "a neighbour")
    assert run.report["incidents"][0]["culprit_pid"] == neighbor.pid


@pytest.mark.parametrize("name", EXPECTED)
def test_a_script_that_fills_the_card(card, name):
    check(card, card.runs[name].finish(), *EXPECTED[name])


def test_growing_lengths_fragment_a_trainers_pool_and_the_advice_cures_it(card):
    run = card.runs["growing_lengths"].finish()
    cured = card.runs["growing_lengths_cured"].finish(str(run.printed["steps"] + 1))
    print(f"It failed in step {run.printed['steps'] + 1}. With expandable segments:", cured.summary)
    check(card, run, [({"fragmentation"}, True)], "expandable_segments:True")
    assert cured.status == 0
