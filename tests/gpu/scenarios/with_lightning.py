import lightning
import llama
import settings
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

args = settings.parse()
settings.limit_pytorch(args.device)


class LanguageModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.history = []

    def training_step(self, tokens):
        outputs = self.model(tokens, labels=tokens)
        if args.mistake == "outputs":
            logits = outputs.logits.detach()
            self.history.append(logits.cpu() if args.fix else logits)
        if args.mistake == "graphs":
            score = self.model(tokens[:1], labels=tokens[:1]).loss
            self.history.append(score.item() if args.fix else score)
        return outputs.loss

    def on_train_epoch_end(self):
        if args.mistake == "eval":
            self.eval()
            held_out = llama.text(48, self.device)
            with torch.set_grad_enabled(not args.fix):
                print(self.model(held_out, labels=held_out).loss.item())

    def configure_optimizers(self):
        kind = torch.optim.SGD if args.mistake == "optimizer" and args.fix else torch.optim.AdamW
        return kind(self.parameters(), lr=1e-4)


model, batch, steps = llama.build(args)
trainer = lightning.Trainer(
    max_epochs=1,
    devices=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    plugins=[LightningEnvironment()],
)
trainer.fit(LanguageModel(model), torch.utils.data.DataLoader(llama.text(batch * steps), batch))
