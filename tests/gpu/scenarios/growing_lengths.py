"""A Trainer whose sequences get longer with each step, until the card is full. Its input is the last step."""

import tempfile

import settings
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

WORDS, ROWS = 128_000, 8
config = LlamaConfig(
    vocab_size=WORDS,
    hidden_size=256,
    intermediate_size=704,
    num_hidden_layers=4,
    num_attention_heads=4,
    use_cache=False,
)
model, lengths = LlamaForCausalLM(config), []


def collate(rows):
    first = torch.cuda.mem_get_info()[1] // (8 * ROWS * WORDS * 4)  # Its logits are an eighth of the card.
    lengths.append(int(first * 1.05 ** len(lengths)))
    tokens = torch.randint(WORDS, (len(rows), lengths[-1]))
    return {"input_ids": tokens, "labels": tokens}


steps = int(settings.wait_for_turn() or 40)
with tempfile.TemporaryDirectory() as directory:
    options = TrainingArguments(
        directory,
        per_device_train_batch_size=ROWS,
        max_steps=steps,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = Trainer(model=model, args=options, train_dataset=[{}] * ROWS * steps, data_collator=collate)
    try:
        trainer.train()
    finally:
        print("steps", trainer.state.global_step)
