import tempfile

import llama
import settings
import torch
from transformers import Trainer, TrainingArguments

args = settings.parse()
settings.limit_pytorch(args.device)


class LoggingTrainer(Trainer):
    def __init__(self, **options):
        super().__init__(**options)
        self.history = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        if args.mistake == "outputs":
            logits = outputs.logits.detach()
            self.history.append(logits.cpu() if args.fix else logits)
        if args.mistake == "graphs":
            held_out = llama.text(1, args.device)
            score = model(held_out, labels=held_out).loss
            self.history.append(score.item() if args.fix else score)
        return outputs.loss


def evaluate(model):
    model.eval()
    held_out = llama.text(48, args.device)
    with torch.set_grad_enabled(not args.fix):
        return model(held_out, labels=held_out).loss.item()


model, batch, steps = llama.build(args)
with tempfile.TemporaryDirectory() as directory:
    options = TrainingArguments(
        directory,
        per_device_train_batch_size=batch,
        max_steps=steps,
        optim="sgd" if args.mistake == "optimizer" and args.fix else "adamw_torch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in llama.text(batch * steps)]
    trainer = LoggingTrainer(model=model, args=options, train_dataset=rows)
    trainer.train()
if args.mistake == "eval":
    evaluate(model)
