"""The watcher on a scripted GPU, whose total and lists change at chosen moments."""

import random
from types import SimpleNamespace

import pytest

from gpumemd.sampling.nvml import list_budget
from gpumemd.sampling.nvml import watcher as watcher_module
from gpumemd.sampling.nvml.list_budget import ListBudget
from gpumemd.sampling.nvml.watcher import Watcher
from gpumemd.units import GIB, MIB

OVERHEAD = 9 * MIB
TICK = 0.02


class ScriptedDevice:
    uuid, unified = "GPU-scripted", False

    def __init__(self, sizes):
        self.sizes, self.graphics, self.unlisted = sizes, {}, OVERHEAD
        self.during_next_list = {}
        self.lists = []

    def used(self):
        return sum((self.sizes | self.graphics).values()) + self.unlisted

    def processes(self, everywhere):
        self.lists.append(everywhere)
        self.sizes, self.during_next_list = self.sizes | self.during_next_list, {}
        return self.sizes | (self.graphics if everywhere else {})


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(watcher_module, "time", clock)
    monkeypatch.setattr(list_budget, "time", clock)
    return clock


def settled(sizes, budget=None):
    watcher = Watcher(device := ScriptedDevice(sizes), budget)
    watcher.look()
    watcher.look()
    device.lists.clear()
    return device, watcher


def test_a_steady_gpu_is_not_listed():
    device, watcher = settled({1: GIB})
    assert (watcher.look(), device.lists, watcher.level.unattributed) == (None, [], OVERHEAD)


def test_memory_freed_during_the_list_is_not_unattributed():
    device, watcher = settled({1: GIB})
    device.sizes[1], device.during_next_list = 3 * GIB, {1: 2 * GIB}
    level = watcher.look()
    assert (level.used, level.unattributed) == (3 * GIB + OVERHEAD, None)
    assert watcher.look().unattributed == OVERHEAD


def test_an_allocation_that_reaches_the_total_first_still_finds_its_owner():
    device, watcher = settled({1: GIB})
    device.unlisted += GIB
    assert watcher.look().processes == {1: GIB}
    device.unlisted, device.sizes[1] = OVERHEAD, 2 * GIB
    level = watcher.look()
    assert (level.processes, level.unattributed) == ({1: 2 * GIB}, OVERHEAD)


def test_a_full_sample_asks_the_empty_lists_when_memory_is_unexplained_and_now_and_then(clock):
    device, watcher = settled({1: GIB}, ListBudget())
    watcher.look_closely(device.used())
    clock.now += 5
    watcher.look_closely(device.used())
    assert device.lists == [False, True]
    device.graphics[2] = MIB
    assert watcher.look_closely(device.used()).processes == {1: GIB, 2: MIB}


def test_memory_that_changes_hands_unseen_is_found_by_the_next_sample():
    device, watcher = settled(dict.fromkeys(range(32), GIB), ListBudget())
    device.sizes |= {0: GIB - MIB, 1: GIB + MIB}
    assert watcher.look() is None
    assert watcher.look_closely(device.used()).processes == device.sizes


class TestManyProcessesThatKeepAllocating:
    @pytest.fixture(autouse=True)
    def use_up_the_budget(self, clock):
        self.clock, self.chance = clock, random.Random(0)
        self.device, self.watcher = settled(dict.fromkeys(range(1, 33), GIB), ListBudget())
        for _ in range(100):
            self.tick()
        self.device.lists.clear()

    def tick(self):
        self.clock.now += TICK
        self.device.sizes[self.chance.randrange(2, 33)] = GIB + self.chance.randrange(32) * MIB
        self.watcher.look()
        return self.watcher.level

    def test_every_total_is_seen_with_few_lists_and_nothing_falsely_unattributed(self):
        for _ in range(500):
            level = self.tick()
            assert level.used == self.device.used()
            assert level.unattributed in (None, OVERHEAD)
        assert 15 <= len(self.device.lists) <= 25

    @pytest.mark.parametrize("steps", [[256], [100, 200, 260], [64, 128, 192, 256, 320]])
    def test_a_large_spike_reaches_its_process(self, steps):
        for _ in range(50):
            for step in steps:
                self.device.sizes[1] = GIB + step * MIB
                level = self.tick()
            assert level.processes[1] == GIB + steps[-1] * MIB
            self.device.sizes[1] = GIB
            assert self.tick().processes[1] == GIB
            self.tick()

    def test_a_spike_is_not_hidden_by_what_others_free(self):
        self.device.sizes[1] += 256 * MIB
        self.device.sizes[2] -= 128 * MIB
        assert self.watcher.look().processes == self.device.sizes
        self.device.sizes[3] += 256 * MIB
        self.watcher.look()
        self.clock.now += TICK
        self.device.sizes[3] -= 256 * MIB
        self.device.sizes[4] += 258 * MIB
        assert self.watcher.look().processes == self.device.sizes

    def test_a_total_that_ran_ahead_of_its_list_is_explained_at_the_next_tick(self):
        self.watcher.look_closely(self.device.used())
        self.device.unlisted += 128 * MIB
        self.watcher.look()
        self.device.unlisted, self.device.sizes[1] = OVERHEAD, GIB + 128 * MIB
        assert self.watcher.look().processes == self.device.sizes

    def test_a_small_change_gets_its_list_with_the_next_sample(self):
        self.device.sizes[1] += MIB
        self.watcher.look()
        self.watcher.look_closely(self.device.used())
        assert (self.watcher.level.processes, self.watcher.level.unattributed) == (
            self.device.sizes,
            OVERHEAD,
        )
