"""Ways to fill a whole card. Each waits for its turn before it starts CUDA."""

import ctypes
import os
import sys
import time

import settings
import torch
from torch import nn

GIB = 1 << 30


def take(size):
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def new_model():
    return nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(256, 256), nn.GELU()))).cuda()


def step(model, rows):
    model.zero_grad()
    model(torch.randn(rows, 256, device="cuda")).sum().backward()
    torch.cuda.synchronize()


def train():
    step(new_model(), 1 << 19)  # 17 GiB.


def finder():
    model, rows = new_model(), 1 << 27
    while True:
        try:
            step(model, rows)
            break
        except torch.OutOfMemoryError:
            rows //= 2
        torch.cuda.empty_cache()
    for _ in range(3):
        step(model, rows)
    return model, rows


def finder_then_crash():
    model, rows = finder()
    time.sleep(1)
    torch.cuda.empty_cache()
    step(model, 5 * rows // 2)


def leak():
    model, history = new_model(), []
    weights = take(free_bytes() / 2)
    while True:
        step(model, 1 << 14)
        history.append(torch.zeros(weights.numel() // 1000, device="cuda"))
        time.sleep(0.05)


def raw_allocations():
    model, pointer = new_model(), ctypes.c_void_p()
    step(model, 16)
    size = ctypes.c_size_t(free_bytes() - 6 * GIB)
    assert not ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(pointer), size)
    step(model, 1 << 19)


def graph_pools():
    model, graphs, size = new_model(), [], (free_bytes() - 8 * GIB) // 4
    step(model, 16)
    for _ in range(4):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            take(size).zero_()
    step(model, 1 << 19)


def ranks():
    """Both use GPU 0. The first has most of it by the time that the second trains."""
    model = new_model()
    if os.environ["RANK"] == "0":
        held = take(free_bytes() - 10 * GIB)
        time.sleep(60)
        del held
    while free_bytes() > 20 * GIB:
        time.sleep(0.05)
    step(model, 1 << 19)


settings.wait_for_turn()
globals()[sys.argv[1]]()
