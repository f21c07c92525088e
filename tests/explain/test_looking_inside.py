"""The agent's entry points, on real frames and containers that hold a stand-in's tensors."""

import gc
import json
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import standin_torch
from pydantic import TypeAdapter
from standin_torch import Adam, Module, MulBackward0, Parameter, Storage, Tensor

from gpumemd.agent import explain
from gpumemd.agent.explain import pause, peak
from gpumemd.agent.explain.torch_allocator import TorchAllocator
from gpumemd.agent.explain.variables import local_variables
from gpumemd.explanation import MOST_EXPLANATION_BYTES, Explanation, PeakByLine, RecordedGrowth, Roles
from gpumemd.units import MIB


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", standin_torch.make())
    monkeypatch.setattr(explain, "_budget", pause.FailureBudget())
    monkeypatch.setattr(TorchAllocator, "recordings", 0)
    monkeypatch.setattr(pause, "LOOK_SECONDS", 2)  # A busy machine must not cut a search short.
    monkeypatch.setattr(explain.moments, "_HURRIED_SECONDS", 0.05)
    return sys.modules["torch"]


def parse(kind, data):
    return TypeAdapter(kind).validate_json(json.dumps(data))


def failure():
    explain._budget = pause.FailureBudget()
    return parse(Explanation, explain.explain_failure(0))


def this_line():
    return sys._getframe(1).f_lineno


def test_roles_add_up_with_views_and_tied_weights_counted_once(torch):
    weight = Parameter(8 * MIB)
    weight.grad = Tensor(8 * MIB)
    model = Module(embedding=Module(weight), head=Module(Parameter(view_of=weight)))
    optimizer = Adam([weight])
    optimizer.state[weight] = {"exp_avg": Tensor(8 * MIB), "exp_avg_sq": Tensor(8 * MIB)}
    history = [Tensor(MIB) for _ in range(5)]
    job = model, history[0], Tensor(view_of=history[1]), Storage(3 * MIB)
    torch.cuda.graph_pool = 2 * MIB
    found = failure()
    assert found.roles == Roles(8 * MIB, 8 * MIB, 16 * MIB, 0, 5 * MIB, 2 * MIB, 3 * MIB)
    assert [(h.name, h.kind, h.items, h.size_bytes) for h in found.private.holders] == [
        ("history", "list", 5, 5 * MIB)
    ]
    del job


@pytest.mark.parametrize("dropping", ["other.grad = None", "del other.grad", "setattr(other, 'grad', None)"])
def test_no_gradient_is_read_while_a_thread_is_in_the_middle_of_dropping_one(dropping):
    weight, other, has_begun, may_end = Parameter(MIB), Parameter(MIB), threading.Event(), threading.Event()

    class SlowToFree:
        def __del__(self):
            has_begun.set()
            may_end.wait()

    weight.grad, other.grad = Tensor(MIB), SlowToFree()
    many_names = "; ".join(f"name{number} = 0" for number in range(300))  # So the instruction has a prefix.
    thread = threading.Thread(target=exec, args=[f"{many_names}; {dropping}", {"other": other}])
    thread.start()
    has_begun.wait()
    meanwhile = failure().roles.gradients_bytes
    may_end.set()
    thread.join()
    other.grad = None
    assert (meanwhile, failure().roles.gradients_bytes) == (0, MIB)


def test_a_thread_that_only_speaks_of_gradients_hides_none():
    weight, has_begun, may_end = Parameter(MIB), threading.Event(), threading.Event()
    weight.grad = Tensor(MIB)

    def elsewhere():
        setattr(SimpleNamespace(), "grad", None)  # noqa: B010
        has_begun.set()
        may_end.wait()

    (thread := threading.Thread(target=elsewhere)).start()
    has_begun.wait()
    meanwhile = failure().roles.gradients_bytes
    may_end.set()
    thread.join()
    assert meanwhile == MIB


def test_a_first_step_counts_the_state_that_is_still_to_come():
    weight = Parameter(8 * MIB)
    optimizer = Adam([weight])
    optimizer.param_groups[0]["amsgrad"] = True
    training = failure().training
    assert (training.full_gradients_bytes, training.full_optimizer_bytes) == (8 * MIB, 24 * MIB)


def test_a_forward_pass_tells_how_far_it_got():
    class Layer(Module):
        def forward(self, children=()):
            return children[0].forward() if children else failure()

    layers = {str(n): Layer(Parameter(MIB)) for n in range(4)}
    found = Layer(**layers).forward([layers["1"]])
    assert (found.phase, found.training.forward_ratio) == ("forward", 0.375)


def test_kept_graphs_count_only_until_backward_has_freed_them():
    losses = [Tensor(512, grad_fn=MulBackward0(MIB)) for _ in range(6)]
    found = failure()
    assert found.roles.saved_for_backward_bytes == 6 * MIB
    assert (found.private.holders[0].name, found.private.holders[0].graphs) == ("losses", 6)
    for loss in losses:
        loss.grad_fn.saved = None
    assert failure().private.holders[0].graphs == 0


def test_holders_are_found_in_attributes_slots_and_closures_and_keys_are_not_quoted():
    class Slotted:
        __slots__ = ("cache", "unset")

    def remember(kept):
        return lambda: kept

    state = SimpleNamespace(inner=Slotted(), hook=remember(deque([Tensor(MIB)])))
    state.inner.cache = {"a secret prompt": (Tensor(2 * MIB),)}
    holders = failure().private.holders
    assert [(h.name, h.kind) for h in holders] == [
        ("state.inner.cache", "dict"),
        ("state.hook.kept", "deque"),
    ]


def test_none_of_the_jobs_code_runs():
    ran = []

    def trap(*args):
        ran.append(args[1:])
        raise AssertionError

    hooks = ("__getattribute__", "__len__", "__iter__", "__repr__", "__bool__", "__eq__", "__hash__")
    traps = {**dict.fromkeys(hooks, trap), "items": trap, "values": trap, "__class__": property(trap)}
    meta = type("Meta", (type,), dict.fromkeys(("__getattribute__", "__hash__", "__eq__"), trap))
    box = meta("Box", (), {**traps, "__dict__": property(trap)})()
    sly = Tensor(MIB)
    sly.__class__ = type("Sly", (Tensor,), {**traps, "__slots__": (), "shape": property(trap)})
    box.kept = meta("List", (list,), traps)([meta("Dict", (dict,), traps)(a=sly, b=Tensor(MIB))])
    holder = failure().private.holders[0]
    assert (holder.name, holder.size_bytes, ran) == ("box.kept", 2 * MIB, [])


def test_nothing_of_the_jobs_is_kept_or_changed():
    def step():
        tensor = Tensor(MIB)
        watcher = weakref.ref(tensor)
        assert failure().private.holders[0].name == "tensor"
        del tensor
        return watcher()

    interval = sys.getswitchinterval()
    gc.disable()
    try:
        assert step() is None
        assert not gc.isenabled()
    finally:
        gc.enable()
    failure()
    assert (gc.isenabled(), sys.getswitchinterval()) == (True, interval)


def test_variables_are_read_from_running_and_finished_frames():
    outer = "free"

    def function(argument, captured):
        deleted = inner = "cell"
        del deleted
        (lambda: (inner, captured, outer))()
        return dict(local_variables(sys._getframe())), sys._getframe()

    running, frame = function(1, 2)
    assert running == {"argument": 1, "captured": 2, "inner": "cell", "outer": "free"}
    assert dict(local_variables(frame)) == running
    frame.clear()
    assert dict(local_variables(frame)) == {}


def test_a_huge_data_set_does_not_hide_the_rest(monkeypatch):
    monkeypatch.setattr(pause, "LOOK_SECONDS", 0.3)
    rows = [[[n] for n in range(1000)] for _ in range(300)]
    deep = SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(kept=[Tensor(MIB)])))
    found = failure()
    assert (found.private.holders[0].name, found.cut_short) == ("deep.a.b.kept", False)
    del rows, deep


def test_a_search_that_runs_out_of_time_among_tensors_says_so(monkeypatch):
    monkeypatch.setattr(pause, "LOOK_SECONDS", 0.2)
    many = [Tensor(MIB, grad_fn=MulBackward0(MIB))] * 5_000_000
    found = failure()
    assert (found.cut_short, found.roles.unseen_bytes) == (True, MIB)
    del many


def test_an_explanation_is_bounded_whatever_the_names():
    state = SimpleNamespace(**{"\U0001f600\udc80" * 500 + str(n): [Tensor(MIB)] for n in range(50)})
    found = explain.explain_failure(0)
    assert len(json.dumps(found)) < MOST_EXPLANATION_BYTES
    assert parse(Explanation, found).private.holders
    del state


def test_a_loop_of_failures_is_explained_once_and_the_last_error_always():
    def allocate():
        kept = [Tensor(MIB)]
        raise MemoryError(len(kept))

    assert explain.explain_failure(0)
    assert explain.explain_failure(0) is None
    with pytest.raises(MemoryError) as caught:
        allocate()
    found = parse(Explanation, explain.explain_error(caught.value, "pytorch"))
    assert (found.private.where.function, found.private.holders[0].name) == ("allocate", "kept")
    other = parse(Explanation, explain.explain_error(caught.value, "cupy"))
    assert (other.roles, other.private.where) == (None, found.private.where)


def test_a_failure_on_autograds_thread_has_the_line_that_called_backward(torch):
    found, library = [], {"thread": threading.Thread(target=lambda: found.append(failure()))}
    source = "def backward(): thread.start(); thread.join()"
    exec(compile(source, "/site-packages/torch/autograd/__init__.py", "exec"), library)
    torch._C._current_graph_task_id = lambda: 0
    saved = Storage(MIB)
    library["backward"]()
    assert (found[0].phase, found[0].roles.saved_for_backward_bytes) == ("backward", saved.nbytes())


def leak_while(watching):
    history = []
    while watching.is_alive():
        activations = Tensor(8 * MIB)
        history.append(Tensor(MIB))
        line = this_line() - 1
        del activations
        time.sleep(0.01)
    return line


def watch_a_leak(meanwhile=lambda: None):
    found = []
    watching = threading.Thread(target=lambda: found.extend(explain.record_growth(0.6)))
    watching.start()
    meanwhile()
    line = leak_while(watching)
    return parse(RecordedGrowth, found[0][1]), line


def test_a_recording_names_the_leaking_line_and_its_holder_and_ends(torch):
    growth, line = watch_a_leak()
    assert [usage.where.line for usage in growth.private.lines] == [line]
    assert [holder.name for holder in growth.private.holders] == ["history"]
    assert torch.cuda.trace is None


def test_a_jobs_own_recording_is_left_alone(torch):
    torch.cuda._record_memory_history()
    trace = torch.cuda.trace
    growth, _ = watch_a_leak()
    assert (growth.obstacle, growth.private.holders[0].name) == ("own_recording", "history")
    assert (torch.cuda.trace is trace, torch.cuda.snapshots) == (True, 0)


def test_a_recording_that_the_job_starts_meanwhile_stays_on(torch):
    def take_over():
        while torch.cuda.trace is None:
            time.sleep(0.001)
        torch.cuda._record_memory_history()

    watch_a_leak(take_over)
    assert torch.cuda.trace


def test_a_peak_is_explained_long_after_it_left_the_trace(torch, monkeypatch, tmp_path):
    monkeypatch.setattr(peak, "EVENTS", 100)
    recorder = explain.PeakRecorder(torch, str(tmp_path / "snapshot"))
    line = this_line()
    weights = Tensor(2 * MIB)
    Tensor(9 * MIB)
    for _ in range(300):
        Tensor(MIB)
        recorder.poll()
    found = parse(PeakByLine, recorder.finish()[0][1])
    assert [(u.where.line - line, u.size_bytes) for u in found.private.lines] == [(2, 9 * MIB), (1, 2 * MIB)]
    assert (found.peak_bytes, found.unseen_bytes, torch.cuda.snapshots) == (11 * MIB, 0, 1)
    trace = pickle.loads((tmp_path / "snapshot").read_bytes())["device_traces"][0]
    assert max(event["size"] for event in trace) == 9 * MIB
    del weights


JAX_JOB = """
import json, jax.numpy as jnp
from gpumemd.agent import explain
explain.moments.jax.PLATFORM, explain.pause.LOOK_SECONDS = "cpu", 2
assert explain.explain_now() == []
history = [jnp.ones(1 << 18) + n for n in range(5)]
print(json.dumps(explain.explain_now()[0][1]))
"""


def test_jax_gets_its_live_arrays_by_line_and_by_holder():
    environment = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": ":".join(sys.path)}
    found = parse(
        Explanation, json.loads(subprocess.check_output([sys.executable, "-c", JAX_JOB], env=environment))
    )
    line, holder = found.private.lines[0], found.private.holders[0]
    assert (line.where.line, line.size_bytes, line.blocks) == (6, 5 * MIB, 5)
    assert (holder.name, holder.size_bytes, found.roles.live_bytes) == ("history", 5 * MIB, 5 * MIB)
