"""Trains ResNet-50 on synthetic images, as a usual script would. It knows nothing of memfit."""

import argparse

import torch
import torchvision
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((3, 224, 224), index % 256, dtype=torch.uint8), index % 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=90)
    args = parser.parse_args()

    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()
    training = DataLoader(Images(100_000), args.batch_size, shuffle=True)
    validation = DataLoader(Images(5_000), args.batch_size)

    for epoch in range(args.epochs):
        model.train()
        for images, labels in training:
            with torch.autocast("cuda"):
                loss = cross_entropy(model(images.cuda() / 255), labels.cuda())
            assert torch.isfinite(loss)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        model.eval()
        correct = 0
        with torch.no_grad():
            for images, labels in validation:
                correct += int((model(images.cuda() / 255).argmax(1) == labels.cuda()).sum())
        print(f"epoch {epoch}: {correct} correct")
        torch.save(model.state_dict(), "last.pt")


if __name__ == "__main__":
    main()
