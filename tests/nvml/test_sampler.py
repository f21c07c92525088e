"""When the sampler looks at a simulated GPU, on a clock that the test moves."""

import itertools
from types import SimpleNamespace

import pynvml
import pytest

from gpumemd.sampling import open_gpu as open_gpu_module
from gpumemd.sampling import sampler as sampler_module
from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.nvml import device as device_module
from gpumemd.sampling.nvml import list_budget
from gpumemd.sampling.nvml import watcher as watcher_module
from gpumemd.sampling.nvml.driver import Driver
from gpumemd.sampling.readings import Assignment, GpuFailed, Levels, Sample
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
    for module in (sampler_module, open_gpu_module, watcher_module, list_budget):
        monkeypatch.setattr(module, "time", clock)

    def start():
        messages = []
        assignment = Assignment(1, 0.02, False, 3, frugal=True)
        sampler = sampler_module.Sampler(
            Driver(SimulatedNvml(str(node.directory))), assignment, messages.append, Heartbeat()
        )

        def run(seconds):
            end, woke = clock.now + seconds, []

            def sleep(pause):
                clock.now = min(clock.now + pause + 1e-6, end)
                woke.append(clock.now)
                return clock.now == end

            while not sampler.wait(sleep):
                sampler.work()
            return woke[:-1]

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


def test_every_spike_is_seen_between_quiet_ticks(node, gpu, watch):
    gpu.hold(1, CONTEXT)
    node.add_gpu().hold(2, CONTEXT)
    sampler, sizes = watch(), range(GIB, GIB + 60 * MIB, MIB)
    for size in sizes:
        sampler.run(0.313)
        gpu.hold(1, size)
        sampler.run(0.021)
        gpu.hold(1, CONTEXT)
    sampler.run(1)
    levels = [level for each in sampler.messages if isinstance(each, Levels) for level in each.changes]
    assert {level.processes.get(1) for level in levels} >= set(sizes)


def test_a_tick_that_finds_nothing_new_does_not_trouble_the_watcher(gpu, watch, monkeypatch):
    gpu.hold(1, CONTEXT)
    sampler, looks, look = watch(), [], watcher_module.Watcher.look
    sampler.run(1.5)
    monkeypatch.setattr(watcher_module.Watcher, "look", lambda self: looks.append(self) or look(self))
    assert len(sampler.run(2)) >= 100
    assert len(looks) <= 4


def test_a_gpu_that_is_lost_between_samples_is_told_of_at_the_next_tick(gpu, watch):
    gpu.hold(1, CONTEXT)
    sampler = watch()
    sampler.run(2.1)
    gpu.fail(pynvml.NVML_ERROR_GPU_IS_LOST)
    sampler.run(0.03)
    assert isinstance(sampler.messages[-1], GpuFailed)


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
