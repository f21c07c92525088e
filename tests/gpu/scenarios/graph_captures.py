"""Captures and replays CUDA graphs."""

import time

import settings
import torch

inputs = torch.ones(1 << 22, device="cuda")
for _ in settings.until_told():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = inputs
        for _ in range(50):
            outputs = outputs + 1
            time.sleep(0.001)
    graph.replay()
    assert outputs[0].item() == 51
    time.sleep(0.05)
