"""An everyday CUDA training script, with loader workers, AMP, evaluation and checkpoints."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--eval-batch-factor", type=int, default=1, help="evaluation batch / training batch")
parser.add_argument("--samples", type=int, default=256, help="in each of the two data sets")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--out", type=Path, default=Path("runs"))
args = parser.parse_args()


class Images(Dataset):
    def __len__(self):
        return args.samples

    def __getitem__(self, index):
        return torch.full((3, 64, 64), index / args.samples), index % CLASSES


def block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def loader(batch_size, shuffle):
    workers = {"num_workers": args.workers, "multiprocessing_context": "fork"} if args.workers else {}
    return DataLoader(Images(), batch_size, shuffle, pin_memory=True, **workers)


def train():
    model.train()
    for images, labels in loader(args.batch_size, shuffle=True):
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
        assert torch.isfinite(loss)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@torch.no_grad()
def evaluate():
    model.eval()
    correct = 0
    for images, labels in loader(args.batch_size * args.eval_batch_factor, shuffle=False):
        correct += (model(images.cuda()).argmax(1) == labels.cuda()).sum().item()
    return correct / args.samples


model = nn.Sequential(
    block(3, 128, 1),
    block(128, 128, 1),
    block(128, 256, 2),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(256, CLASSES),
).cuda()
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler()
args.out.mkdir(exist_ok=True)

for epoch in range(args.epochs):
    train()
    print(f"epoch {epoch}: accuracy {evaluate():.3f}")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, args.out / "last.tmp")
    (args.out / "last.tmp").replace(args.out / "last.pt")

model.load_state_dict(torch.load(args.out / "last.pt", map_location="cuda", weights_only=True)["model"])
print(f"allocated={torch.cuda.max_memory_allocated()} reserved={torch.cuda.max_memory_reserved()}")
