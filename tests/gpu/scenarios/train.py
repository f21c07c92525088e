"""Trains, and then keeps the output of every validation step."""

import settings
import torch
from torch import nn


def batch():
    return torch.randn(16384, 4096, device="cuda"), torch.randint(32768, (16384,), device="cuda")


def train(model, optimizer):
    for _ in range(3):
        inputs, labels = batch()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


@torch.no_grad()
def validate(model):
    history = []
    for _ in range(200):
        inputs, _ = batch()
        history.append(model(inputs))
    return history


settings.wait_for_turn()
torch.set_float32_matmul_precision("high")
layers = [layer for _ in range(8) for layer in (nn.Linear(4096, 4096, device="cuda"), nn.GELU())]
model = nn.Sequential(*layers, nn.Linear(4096, 32768, device="cuda"))
optimizer = torch.optim.AdamW(model.parameters())
train(model, optimizer)
validate(model)
