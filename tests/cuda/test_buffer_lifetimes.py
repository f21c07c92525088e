"""Buffers, managers and the process end in any order, with work still queued."""

import random
import subprocess
import sys

import pytest

np = pytest.importorskip("numpy")

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error")]

MOST_BUFFERS = 16
SIZES = [1, 6, 1000, 4097, 50_000]


class Program:
    """Uses buffers at random, and keeps a NumPy array of what each should hold."""

    def __init__(self, seed, cuda, torch, stall):
        self.chance, self.cuda, self.torch, self.stall = random.Random(seed), cuda, torch, stall
        self.kinds = list(cuda.resources.KINDS)
        self.managers = [cuda.BufferManager() for _ in range(3)]
        self.expected = {}

    def step(self):
        manager = self.chance.choice(self.managers)
        if not self.expected or self.chance.random() < 0.2:
            self.create(manager)
        else:
            actions = [self.clone, self.fill, self.move, self.drop, self.read, self.view]
            actions += [self.keep_busy, self.trim, self.replace]
            self.chance.choice(actions)(manager, self.chance.choice(list(self.expected)))
        if len(self.expected) > MOST_BUFFERS:
            del self.expected[next(iter(self.expected))]

    def create(self, manager):
        data = np.arange(self.chance.choice(SIZES), dtype=np.int32) + self.chance.randrange(1, 10**6)
        self.expected[manager.copy_from(data, self.chance.choice(self.kinds))] = data

    def clone(self, manager, buffer):
        self.expected[manager.copy_from(buffer, self.chance.choice(self.kinds))] = self.expected[buffer]

    def fill(self, manager, buffer):
        manager.fill(buffer, value := self.chance.randrange(1, 10**6))
        self.expected[buffer] = np.full(buffer.size, value, np.int32)

    def move(self, _, buffer):
        buffer.resize(buffer.capacity + 1)
        buffer.resize(self.expected[buffer].size)

    def drop(self, _, buffer):
        del self.expected[buffer]

    def read(self, manager, buffer):
        assert np.array_equal(manager.copy_from(buffer, "cpu"), self.expected[buffer]), buffer

    def view(self, _, buffer):
        in_numpy = self.cuda.resources.KINDS[buffer.kind].on_host and self.chance.random() < 0.5
        seen = np.from_dlpack(buffer) if in_numpy else self.torch.from_dlpack(buffer).cpu()
        assert np.array_equal(seen, self.expected[buffer]), buffer

    def keep_busy(self, manager, _):
        self.stall(manager.stream, cycles=2_000_000)

    def trim(self, manager, _):
        manager.trim_to(0)

    def replace(self, manager, _):
        if self.chance.random() < 0.5:
            manager.close()
        stream = self.chance.choice([None, None, self.torch.cuda.Stream(), self.torch.cuda.default_stream()])
        self.managers[self.managers.index(manager)] = self.cuda.BufferManager(stream)


@pytest.mark.parametrize("seed", range(4))
def test_random_use_loses_no_byte_and_no_count(cuda, torch, stall, counted, seed):
    program = Program(seed, cuda, torch, stall)
    for _ in range(3000):
        program.step()
    assert sum(counted().values()) == sum(4 * buffer.capacity for buffer in program.expected)
    program.expected.clear()
    assert counted() == {}


@pytest.mark.usefixtures("cuda", "torch")
@pytest.mark.parametrize("stream", ["None", "torch.cuda.Stream()", "torch.cuda.default_stream()"])
def test_a_program_ends_quietly_with_live_views_and_queued_work(stream):
    script = f"""
import torch
from gpumemd.cuda import BufferManager, resources
manager = BufferManager({stream})
buffers = [manager.allocate(kind, 8) for kind in resources.KINDS]
views = [torch.from_dlpack(manager.allocate(kind, 8)) for kind in resources.KINDS]
source, large = torch.ones(8, device="cuda"), manager.gpu(1 << 30)
for _ in range(200):
    manager.zero(large)
manager.copy_from(source, "pinned_pool").close()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
