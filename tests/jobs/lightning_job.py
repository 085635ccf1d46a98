"""Trains a small image classifier with Lightning, with mixed precision, validation and checkpoints."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

CLASSES = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--eval-batch-factor", type=int, default=1, help="validation batch / training batch")
parser.add_argument("--samples", type=int, default=128, help="in each of the two data sets")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--out", default="runs")
args = parser.parse_args()


class Stripes(Dataset):
    def __len__(self):
        return args.samples

    def __getitem__(self, index):
        label = index % CLASSES
        image = torch.zeros(3, 64, 64)
        image[:, :: label + 1] = 1
        return image, label


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 128, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(128, 128, 3, padding=1),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(128, CLASSES),
        )
        self.accuracy = MulticlassAccuracy(CLASSES)

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy(self.layers(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(
    accelerator="gpu",
    devices=1,
    precision="16-mixed",
    max_epochs=args.epochs,
    gradient_clip_val=1.0,
    log_every_n_steps=1,
    default_root_dir=args.out,
)
trainer.fit(
    Classifier(),
    DataLoader(Stripes(), args.batch_size, shuffle=True),
    DataLoader(Stripes(), args.batch_size * args.eval_batch_factor),
)
print(f"allocated={torch.cuda.max_memory_allocated()} reserved={torch.cuda.max_memory_reserved()}")
