"""Captures and replays CUDA graphs for a few seconds."""

import time

import torch

inputs = torch.ones(1 << 22, device="cuda")
end = time.monotonic() + 5
while time.monotonic() < end:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = inputs
        for _ in range(50):
            outputs = outputs + 1
            time.sleep(0.001)
    graph.replay()
    assert outputs[0].item() == 51
    time.sleep(0.05)
