"""Trains with an early spike, and keeps 1 MiB at each step. With `own`, it records its memory itself."""

import sys
import time

import settings
import torch
from torch import nn

model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.GELU()))).cuda()
optimizer = torch.optim.Adam(model.parameters())
if "own" in sys.argv:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=1000)
spike = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
del spike
history = []
for _ in settings.until_told():
    optimizer.zero_grad()
    model(torch.randn(2048, 512, device="cuda")).sum().backward()
    optimizer.step()
    history.append(torch.zeros(1 << 18, device="cuda"))
    time.sleep(0.005)
print("peak", torch.cuda.max_memory_allocated())
if torch.cuda.get_allocator_backend() == "native":
    print("recording", int(torch._C._cuda_isHistoryEnabled()))
