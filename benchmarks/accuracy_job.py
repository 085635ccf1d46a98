"""Takes the five Adam steps of one row of docs/accuracy.md, and prints PyTorch's peaks. It needs a card."""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed._composable import checkpoint

STEPS = 5


@dataclass
class TextModel:
    """An architecture of transformers. `shape` has the published sizes that differ from its defaults."""

    class_name: str
    recomputed: tuple[str, ...]
    shape: dict[str, Any]
    weight_decay = 1e-4

    def build(self) -> torch.nn.Module:
        import transformers

        architecture = getattr(transformers, self.class_name)
        return architecture._from_config(architecture.config_class(**self.shape))

    def batch(self, model: Any, count: int, length: int) -> tuple[torch.Tensor, ...]:
        tokens = torch.randint(model.config.vocab_size, (count, length), device="cuda")
        return tokens, torch.randint_like(tokens, model.config.vocab_size)

    def loss(self, model: Any, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, labels=targets).loss


@dataclass
class ImageModel:
    """An architecture of timm. The tag of its weights sets the number of classes; none are loaded."""

    name_and_tag: str
    recomputed: tuple[str, ...]
    weight_decay = 0.0

    def build(self) -> torch.nn.Module:
        import timm

        return timm.create_model(self.name_and_tag, pretrained=False)

    def batch(self, model: Any, count: int, side: int) -> tuple[torch.Tensor, ...]:
        images = next(model.parameters()).new_empty(count, 3, side, side).normal_()
        return images, torch.randint(model.num_classes, (count,), device="cuda")

    def loss(self, model: Any, images: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(images), classes)


def decoder(layers: int, width: int, inner: int, heads: int, key_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "tie_word_embeddings": True,
    }


MODELS: dict[str, TextModel | ImageModel] = {
    "gemma-2b": TextModel("GemmaForCausalLM", ("GemmaMLP", "GemmaRMSNorm"), decoder(18, 2048, 16384, 8, 1)),
    "gpt2-large": TextModel("GPT2LMHeadModel", (), {"n_layer": 36, "n_embd": 1280, "n_head": 20}),
    "t5-large": TextModel(
        "T5ForConditionalGeneration",
        ("T5LayerFF", "T5LayerNorm"),
        {"num_layers": 24, "d_model": 1024, "d_ff": 4096, "num_heads": 16, "decoder_start_token_id": 0},
    ),
    "llama-3.2-1b": TextModel(
        "LlamaForCausalLM",
        ("LlamaMLP", "LlamaRMSNorm"),
        {**decoder(16, 2048, 8192, 32, 8), "vocab_size": 128_256, "max_position_embeddings": 131_072},
    ),
    "convnextv2_huge": ImageModel("convnextv2_huge.fcmae_ft_in22k_in1k_512", ("GlobalResponseNormMlp",)),
    "vit_huge_patch14_clip_224": ImageModel("vit_huge_patch14_clip_224.laion2b_ft_in12k_in1k", ("Block",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("batch_size", type=int)
    parser.add_argument("size", type=int, help="the sequence length, or an image's side")
    parser.add_argument("precision", choices=["fp32", "fp16", "autocast"])
    parser.add_argument("--checkpointed", action="store_true")
    options = parser.parse_args()
    kind = MODELS[options.model]

    # As the measured runs did. Casting a model afterwards leaves other free blocks in the cache.
    if options.precision == "fp16":
        torch.set_default_dtype(torch.float16)
    with torch.device("cuda"):
        model = kind.build()
    if options.checkpointed:
        for part in [part for part in model.modules() if type(part).__name__ in kind.recomputed]:
            checkpoint(part, preserve_rng_state=False)

    optimizer = torch.optim.Adam(model.parameters(), weight_decay=kind.weight_decay)
    for _ in range(STEPS):
        batch = kind.batch(model, options.batch_size, options.size)
        with torch.autocast("cuda", enabled=options.precision == "autocast"):
            loss = kind.loss(model, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # The measured runs kept nothing from one step to the next.
        del batch, loss
    print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))


if __name__ == "__main__":
    main()
