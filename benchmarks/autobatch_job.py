"""The jobs of autobatch.py. With a batch size it trains; with `find` it runs every finder and prints JSON."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections.abc import Callable
from typing import Any

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", HF_HUB_DISABLE_TELEMETRY="1")

import torch

STEPS = 20
Job = tuple[torch.nn.Module, Callable[[int], torch.Tensor], Callable[[Any], torch.optim.Optimizer]]


def sgd(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def classifier(name: str, optimizer: Callable[[Any], torch.optim.Optimizer]) -> Job:
    import torchvision

    model = torchvision.models.get_model(name).cuda()

    def loss(size: int) -> torch.Tensor:
        images = torch.randn(size, 3, 224, 224, device="cuda")
        return torch.nn.functional.cross_entropy(model(images), torch.randint(1000, (size,), device="cuda"))

    return model, loss, optimizer


def gpt2() -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda()

    def loss(size: int) -> torch.Tensor:
        tokens = torch.randint(50257, (size, 256), device="cuda")
        return model(input_ids=tokens, labels=tokens).loss

    return model, loss, torch.optim.AdamW


def yolo() -> Job:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolov8n.yaml", verbose=False).cuda()
    model.args = get_cfg()

    def loss(size: int) -> torch.Tensor:
        owners = torch.arange(size).repeat_interleave(8).float()
        labels = {
            "batch_idx": owners,
            "cls": torch.zeros(len(owners), 1),
            "bboxes": torch.full((len(owners), 4), 0.5),
        }
        return model({"img": torch.rand(size, 3, 640, 640, device="cuda"), **labels})[0].sum()

    return model, loss, sgd


JOBS: dict[str, Callable[[], Job]] = {
    "ResNet-50": lambda: classifier("resnet50", sgd),
    "ViT-B": lambda: classifier("vit_b_16", torch.optim.AdamW),
    "GPT-2": gpt2,
    "YOLOv8n": yolo,
}


def stepper(job: Job) -> tuple[Callable[[int], None], torch.optim.Optimizer]:
    model, loss, make_optimizer = job
    optimizer = make_optimizer(model.parameters())

    def step(size: int) -> None:
        loss(size).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def with_memfit(job: Job) -> dict[str, int]:
    import memfit

    step, optimizer = stepper(job)
    plan = memfit.find_batch_size(step, restore=[job[0], optimizer], fraction=1)
    print(plan, file=sys.stderr)
    return {"batch": plan.batch_size, "trials": len(plan.trials)}


def with_peer(name: str, job: Job) -> dict[str, int]:
    if name == "ultralytics":
        from ultralytics.utils.autobatch import check_train_batch_size

        return {"batch": check_train_batch_size(job[0], amp=False, batch=0.99, max_num_obj=8)}
    import search_peers

    return search_peers.run(name, search_peers.Job(*job))


def main(name: str, action: str, *finders: str) -> None:
    if action != "find":
        step, _ = stepper(JOBS[name]())
        for _ in range(STEPS):
            step(int(action))
        return
    found = {}
    for finder in finders:
        found[finder] = with_memfit(JOBS[name]()) if finder == "memfit" else with_peer(finder, JOBS[name]())
        gc.collect()
        torch.cuda.empty_cache()
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
