"""Trains one model of torchvision, timm or transformers, built from its default config, on random data."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy

BATCH, LENGTH, SIDE = 2, 128, 224
Job = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def images(side: int = SIDE) -> torch.Tensor:
    return torch.rand(BATCH, 3, side, side, device="cuda")


def integers(*shape: int) -> torch.Tensor:
    return torch.randint(2, (BATCH, *shape), device="cuda")


def tokens() -> torch.Tensor:
    return torch.randint(10, 200, (BATCH, LENGTH), device="cuda")


def torchvision_job(task: str, name: str) -> Job:
    import torchvision

    no_download = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    model = torchvision.models.get_model(name, **no_download)

    def detection() -> torch.Tensor:
        target = {
            "boxes": torch.tensor([[10.0, 20, 120, 160], [50, 60, 200, 210]], device="cuda"),
            "labels": torch.tensor([1, 2], device="cuda"),
            "masks": torch.ones(2, SIDE, SIDE, dtype=torch.uint8, device="cuda"),
        }
        return sum(model(list(images()), [target] * BATCH).values())

    return model, {
        "classification": lambda: cross_entropy(model(images()), integers()),
        "segmentation": lambda: cross_entropy(model(images())["out"], integers(SIDE, SIDE)),
        "video": lambda: cross_entropy(model(torch.rand(BATCH, 3, 16, 112, 112, device="cuda")), integers()),
        "flow": lambda: model(images(256), images(256))[-1].abs().mean(),
        "detection": detection,
    }[task]


def timm_job(_task: str, name: str) -> Job:
    import timm

    model = timm.create_model(name)
    return model, lambda: cross_entropy(model(images(model.pretrained_cfg["input_size"][-1])), integers())


def transformers_job(task: str, name: str) -> Job:
    import transformers

    config = transformers.AutoConfig.for_model(name)
    # Default configs reach billions of parameters, and further layers only repeat the first ones.
    if task == "CausalLM" and getattr(config, "num_hidden_layers", 0) > 12:
        config = transformers.AutoConfig.for_model(name, num_hidden_layers=4)
    if task == "Seq2SeqLM":
        config.decoder_start_token_id = 0
    model = getattr(transformers, f"AutoModel{'' if task == 'Contrastive' else 'For' + task}").from_config(
        config
    )
    inputs: dict[str, Callable[[], dict[str, Any]]] = {
        "ImageClassification": lambda: {"pixel_values": images(), "labels": integers()},
        "SemanticSegmentation": lambda: {"pixel_values": images(), "labels": integers(SIDE, SIDE)},
        "Contrastive": lambda: {"pixel_values": images(), "input_ids": tokens()[:, :64], "return_loss": True},
        "CTC": lambda: {"input_values": torch.rand(BATCH, 32000, device="cuda"), "labels": integers(20) + 1},
        "SpeechSeq2Seq": lambda: {
            "input_features": torch.rand(BATCH, 80, 3000, device="cuda"),
            "labels": tokens(),
        },
    }
    draw = inputs.get(
        task, lambda: {"input_ids": tokens(), "attention_mask": tokens() > 0, "labels": tokens()}
    )
    return model, lambda: model(**draw()).loss


def main() -> None:
    library, task, name = sys.argv[1:]
    model, loss = globals()[f"{library}_job"](task, name)
    optimizer = torch.optim.AdamW(model.cuda().train().parameters())
    for _ in range(3):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            value = loss()
        assert torch.isfinite(value)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
