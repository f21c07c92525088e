"""What the scenarios share. Those that `parse` make one mistake each, in 3 GiB of GPU memory."""

import argparse
import os
import select
import sys

LIMIT_BYTES = 3 << 30


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "mistake", choices=["batch", "optimizer", "outputs", "graphs", "eval", "backward", "none"]
    )
    parser.add_argument("--fix", action="store_true", help="follow the advice")
    parser.add_argument("--divide-batch", type=int, default=1, help="by what the advice says")
    parser.add_argument("--device", default="cuda")
    return parser.parse_args()


def wait_for_turn():
    return sys.stdin.read()


def until_told():
    print("ready", os.getpid(), flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        yield


def limit_jax():
    import pynvml

    pynvml.nvmlInit()
    capacity = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{LIMIT_BYTES / capacity:.4f}"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"


def limit_pytorch(device="cuda"):
    import torch

    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(LIMIT_BYTES / torch.cuda.mem_get_info()[1])
