"""When the sampler looks at a simulated GPU, on a clock that the test moves."""

import itertools
from types import SimpleNamespace

import pytest

from gpumemd.sampling import sampler as sampler_module
from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.nvml import device as device_module
from gpumemd.sampling.nvml import watcher as watcher_module
from gpumemd.sampling.nvml.driver import Driver
from gpumemd.sampling.readings import Assignment, Levels, Sample
from gpumemd.simulator.nvml import SimulatedNvml
from gpumemd.simulator.procfs import procfs_of
from gpumemd.units import GIB, MIB
from gpumemd.watching.answerer import Answerer
from gpumemd.watching.messages import AskUsage

CONTEXT = 518 * MIB


@pytest.fixture
def watch(node, gpu, monkeypatch):
    """Starts a sampler, whose `run` lets seconds pass and returns the times at which it woke."""
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(sampler_module, "time", clock)
    monkeypatch.setattr(watcher_module, "time", clock)

    def start():
        messages, due = [], clock.now
        assignment = Assignment(1, 0.02, False, 3, frugal=True)
        sampler = sampler_module.Sampler(
            Driver(SimulatedNvml(str(node.directory))), assignment, messages.append, Heartbeat()
        )

        def run(seconds):
            nonlocal due
            end, woke = clock.now + seconds, []
            while due <= end:
                clock.now = due
                woke.append(due)
                due += max(sampler.work(), 1e-6)
            clock.now = end
            return woke

        return SimpleNamespace(run=run, messages=messages)

    return start


def test_an_empty_gpu_is_looked_at_less_often_and_no_gap_is_reported(watch):
    sampler = watch()
    assert len(sampler.run(2)) >= 100
    sampler.run(5)
    woke = sampler.run(2)
    assert len(woke) < 30
    assert max(later - earlier for earlier, later in itertools.pairwise(woke)) < 0.101
    assert max(each.longest_gap for each in sampler.messages if isinstance(each, Sample)) < 0.025


def test_a_gpu_with_unseen_users_gets_no_rest(gpu, node, watch):
    gpu.unattributed = CONTEXT
    node.save()
    sampler = watch()
    sampler.run(7)
    assert len(sampler.run(2)) >= 100


@pytest.mark.parametrize("beside_a_busy_gpu", [False, True])
def test_a_first_allocation_is_seen_whenever_its_context_comes(beside_a_busy_gpu, node, gpu, watch):
    if beside_a_busy_gpu:
        node.add_gpu().hold(1, CONTEXT)
    sampler = watch()
    for pid in range(2, 22):
        sampler.run(7 + pid * 0.047)
        for size, seconds in [(CONTEXT, 0.08), (CONTEXT + GIB, 0.025), (CONTEXT, 1)]:
            gpu.hold(pid, size)
            sampler.run(seconds)
        gpu.release(pid)
        levels = [level for each in sampler.messages if isinstance(each, Levels) for level in each[0]]
        assert {pid: CONTEXT + GIB} in [level.processes for level in levels]


def test_process_usage_gives_the_utilization_of_the_last_second(node, gpu, monkeypatch):
    gpu.hold(pid := node.start_process("job"), GIB)
    monkeypatch.setattr(device_module, "time", SimpleNamespace(time=lambda: 100))
    percent_by_second = {90: 0, 99.5: 80}
    monkeypatch.setattr(
        device_module,
        "process_utilization",
        lambda _api, _gpu, since: [(pid, busy) for at, busy in percent_by_second.items() if at * 1e6 > since],
    )
    answerer = Answerer(SimulatedNvml(str(node.directory)), procfs_of(str(node.directory)), parent=0)
    assert answerer._answer(AskUsage(pid)).gpu_utilization == 0.8
