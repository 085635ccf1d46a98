"""Runs Lightning's and accelerate's batch finders, at their defaults, on a job of models.py.

Started by search.py inside a dry run. It prints each one's batch and trials as JSON.
autobatch_job.py runs them on jobs of its own.
"""

from __future__ import annotations

import argparse
import gc
import json
import runpy
from collections.abc import Callable
from typing import Any

import lightning
import torch
from accelerate import find_executable_batch_size
from lightning.pytorch.tuner import Tuner

STEPS = 5


class Job(lightning.LightningModule):
    def __init__(
        self,
        model: torch.nn.Module,
        loss: Callable[[int], torch.Tensor],
        make_optimizer: Callable[[Any], torch.optim.Optimizer],
    ) -> None:
        super().__init__()
        self.model, self.loss, self.make_optimizer = model, loss, make_optimizer
        self.batch_size = 2
        self.sizes_tried: set[int] = set()

    def training_step(self, *_: Any) -> torch.Tensor:
        self.sizes_tried.add(self.batch_size)
        return self.loss(self.batch_size)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters())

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


def run(finder: str, job: Job) -> dict[str, int]:
    batch = {"lightning": with_lightning, "accelerate": with_accelerate}[finder](job)
    return {"batch": batch, "trials": len(job.sizes_tried)}


def reference_job(args: argparse.Namespace) -> Job:
    models = runpy.run_path(args.models)
    build = models["language_job" if args.model in models["LANGUAGE_MODELS"] else "image_job"]
    model, draw, loss_of = build(args, torch.float32)

    def loss(batch_size: int) -> torch.Tensor:
        args.batch_size = batch_size
        with torch.autocast("cuda", enabled=args.precision == "autocast"):
            return loss_of(*draw())

    return Job(model, loss, lambda parameters: torch.optim.Adam(parameters, lr=1e-4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models")
    parser.add_argument("--model", required=True)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    found = {}
    for finder in ("lightning", "accelerate"):
        found[finder] = run(finder, reference_job(args))
        gc.collect()
        torch.cuda.empty_cache()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
