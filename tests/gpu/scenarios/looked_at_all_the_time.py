"""Keeps dropping and replacing tensors, while a second thread looks at it as the agent does on request."""

import threading
import time

import torch
from torch import nn

from gpumemd.agent.explain import pause, pytorch, stacks
from gpumemd.agent.explain.torch_allocator import TorchAllocator

model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(8))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def by_deleting():
    for weight in model.parameters():
        del weight.grad


def by_name():
    for weight in model.parameters():
        setattr(weight, "grad", None)  # noqa: B010


def under_a_mode():
    with torch.device("cuda"):
        model.zero_grad()


def by_replacing():
    for weight in model.parameters():
        weight.grad, weight.data = torch.zeros_like(weight), weight.data.clone()


def gradients_bytes():
    hurried = pause.Look(stacks.thread_stacks()[0], [], unlikely_seconds=0.001)
    return pytorch.explain(TorchAllocator.started(), [0], hurried)[0].roles.gradients_bytes


def look():
    while not done:
        time.sleep(0.0007)
        with pause.job_paused():
            looks.append(gradients_bytes())


done, looks, history = False, [], []
(looker := threading.Thread(target=look)).start()
for drop in (optimizer.zero_grad, by_deleting, by_name, under_a_mode, by_replacing):
    end = time.monotonic() + 3
    while time.monotonic() < end:
        output = model(torch.randn(4, 32, device="cuda"))
        history = [*history[-3:], output.sum(), output * 2]
        history[-2].backward()
        history[-1].detach_()
        optimizer.step()
        drop()
assert looker.is_alive()
done = True
looker.join()
print("with_gradients", sum(map(bool, looks)))
