import settings
import torch
from torch import nn

args = settings.parse()
settings.limit_pytorch(args.device)
WIDTH, DEPTH, CLASSES = {"optimizer": (5632, 8, 10), "backward": (256, 1, 32000)}.get(
    args.mistake, (1024, 8, 4096)
)
BATCH = {"batch": 160_000, "optimizer": 64, "backward": 8700}.get(args.mistake, 4096) // args.divide_batch


def examples(rows):
    return torch.randn(rows, WIDTH, device=args.device), torch.randint(CLASSES, (rows,), device=args.device)


def loss_on(model, rows):
    inputs, labels = examples(rows)
    return nn.functional.cross_entropy(model(inputs), labels)


def train(model, optimizer):
    history = []
    for _ in range(60 if args.mistake in ("outputs", "graphs") else 3):
        optimizer.zero_grad()
        loss = loss_on(model, BATCH)
        loss.backward()
        optimizer.step()
        if args.mistake == "outputs":
            with torch.no_grad():
                outputs = model(examples(BATCH)[0])
            history.append(outputs.cpu() if args.fix else outputs)
        elif args.mistake == "graphs":
            score = loss_on(model, 1024)
            history.append(score.item() if args.fix else score)
        else:
            history.append(loss)  # Harmless: backward has freed its graph.


def evaluate(model):
    model.eval()
    with torch.set_grad_enabled(not args.fix):
        return loss_on(model, 50_000).item()


layers = [layer for _ in range(DEPTH) for layer in (nn.Linear(WIDTH, WIDTH, device=args.device), nn.GELU())]
model = nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES, device=args.device))
print("weights", sum(weight.nbytes for weight in model.parameters()))
kind = torch.optim.SGD if args.mistake == "optimizer" and args.fix else torch.optim.Adam
train(model, kind(model.parameters(), lr=1e-4))
if args.mistake == "eval":
    evaluate(model)
