"""What `run --lines` costs a small Llama's training, beside PyTorch's recording with its defaults.

Run it as `python -m benchmarks.recording`. It needs a GPU, PyTorch and transformers.
"""

import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from gpumemd.agent.explain import PeakRecorder
from gpumemd.agent.explain.torch_allocator import TorchAllocator

ROUNDS, STEPS = 18, 6


def main() -> None:
    config = LlamaConfig(
        vocab_size=8000, hidden_size=512, intermediate_size=1408, num_hidden_layers=8, num_attention_heads=8
    )
    model = LlamaForCausalLM(config).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(8000, (2, 256), device="cuda")

    def train(recorder: PeakRecorder | None = None) -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            if recorder:
                recorder.poll()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    train()
    recorder = PeakRecorder(torch)
    for _ in range(3):  # Fills the trace.
        train()
    model(tokens.repeat(4, 1))  # A new peak.
    start = time.perf_counter()
    peak = recorder.finish()[0][1]
    print(f"Copying the trace holds the job for {time.perf_counter() - start:.2f} s.")
    lines = sum(line["size_bytes"] for line in peak["private"]["lines"])
    parts = {"lines": lines + peak["other_lines_bytes"], "rounding": peak["rounding_bytes"]}
    print(
        *(
            f"{name}: {size / torch.cuda.max_memory_allocated():.2%} of the peak."
            for name, size in parts.items()
        )
    )
    allocator, ours, defaults = TorchAllocator(torch), [], []
    for _ in range(ROUNDS):
        allocator.stop_recording()
        alone = train()
        allocator.start_recording(50_000)
        ours.append(train(recorder) / alone - 1)
        allocator.stop_recording()
        torch.cuda.memory._record_memory_history()
        defaults.append(train() / alone - 1)
    print(f"A step takes {alone / STEPS * 1000:.1f} ms.")
    print(
        f"--lines adds {statistics.median(ours):.1%}, PyTorch's defaults {statistics.median(defaults):.1%}."
    )


if __name__ == "__main__":
    main()
