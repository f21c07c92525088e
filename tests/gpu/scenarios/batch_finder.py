"""Finds the largest batch that fits, then fails in a loop for a while."""

import settings
import torch
from torch import nn

settings.limit_pytorch()
model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.GELU()))).cuda()


def fits(rows):
    try:
        model(torch.randn(rows, 1024, device="cuda")).sum().backward()
    except torch.OutOfMemoryError:
        return False
    finally:
        model.zero_grad()
    return True


low, high = 1, 1 << 18
while high - low > 1:
    middle = (low + high) // 2
    low, high = (middle, high) if fits(middle) else (low, middle)
    torch.cuda.empty_cache()
print("largest", low)
print("left", torch.cuda.memory_allocated())
for _ in range(200):
    fits(1 << 18)
torch.empty(1 << 40, device="cuda")
