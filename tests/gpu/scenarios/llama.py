"""A small, randomly initialised Llama, with the batch size and the count of steps for each mistake."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

TOKENS = 256
SHAPES = {"optimizer": (1536, 8, 8000), "backward": (256, 1, 32000)}
BATCHES = {"batch": 128, "optimizer": 1, "outputs": 8, "backward": 34}
STEPS = {"outputs": 50, "graphs": 30}


def build(args):
    width, layers, words = SHAPES.get(args.mistake, (512, 8, 8000))
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(args.device):
        model = LlamaForCausalLM(config)
    print("weights", sum(weight.nbytes for weight in model.parameters()))
    return model, max(1, BATCHES.get(args.mistake, 2) // args.divide_batch), STEPS.get(args.mistake, 3)


def text(rows, device="cpu"):
    return torch.randint(8000, (rows, TOKENS), device=device)
