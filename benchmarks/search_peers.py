"""Runs Lightning's and accelerate's batch finders, at their defaults, on a job of models.py.

Started by search.py inside a dry run. It prints each one's batch and trials as JSON.
"""

from __future__ import annotations

import argparse
import gc
import json
import runpy
from typing import Any

import lightning
import torch
from accelerate import find_executable_batch_size
from lightning.pytorch.tuner import Tuner

STEPS = 5


class Job(lightning.LightningModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        models = runpy.run_path(args.models)
        build = models["language_job" if args.model in models["LANGUAGE_MODELS"] else "image_job"]
        self.args = args
        self.model, self.draw, self.loss = build(args, torch.float32)
        self.batch_size = 2
        self.sizes_tried: set[int] = set()

    def training_step(self, *_: Any) -> torch.Tensor:
        self.sizes_tried.add(self.batch_size)
        self.args.batch_size = self.batch_size
        with torch.autocast("cuda", enabled=self.args.precision == "autocast"):
            return self.loss(*self.draw())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)

    def train_dataloader(self) -> torch.utils.data.DataLoader[int]:
        return torch.utils.data.DataLoader(range(100_000), self.batch_size)


def with_lightning(job: Job) -> int:
    trainer = lightning.Trainer(accelerator="cuda", devices=1, logger=False, enable_progress_bar=False)
    return Tuner(trainer).scale_batch_size(job, mode="binsearch")


def with_accelerate(job: Job) -> int:
    @find_executable_batch_size
    def train(batch_size: int) -> int:
        job.batch_size = batch_size
        job.zero_grad()
        optimizer = job.configure_optimizers()
        for _ in range(STEPS):
            job.training_step().backward()
            optimizer.step()
            optimizer.zero_grad()
        return batch_size

    return train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models")
    parser.add_argument("--model", required=True)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    found = {}
    for name, find in (("lightning", with_lightning), ("accelerate", with_accelerate)):
        job = Job(args)
        found[name] = {"batch": find(job), "trials": len(job.sizes_tried)}
        del job
        gc.collect()
        torch.cuda.empty_cache()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
