"""The largest training batch under PyTorch's default allocator, its expandable segments and memfit's pool.

Each figure is the answer of `memfit fit` on the null GPU, for an RTX 4090 cut to 8 GiB with no margin and
no overhead, over 4 AdamW steps under autocast. GPT-2's length changes at each step, up to 256; the image
models take 224 pixels. No kernel runs, so this compares placement and says nothing of speed.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODELS = ["resnet50", "mobilenet_v2", "vit_b_16", "gpt2"]
ALLOCATORS = {
    "Default": ([], ""),
    "Expandable segments": ([], "expandable_segments:True"),
    "memfit": (["--allocator", "memfit"], ""),
}
CARD = ["--gpu", "rtx-4090", "--memory", "8GiB", "--fraction", "1", "--overhead", "0"]


def train(name: str, batch: int) -> None:
    import torch

    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel
    else:
        from torchvision.models import get_model
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config()) if name == "gpt2" else get_model(name)
    optimizer = torch.optim.AdamW(model.parameters())
    for length in (120, 200, 256, 176):
        with torch.autocast("cuda"):
            if name == "gpt2":
                tokens = torch.randint(50_000, (batch, length), device="cuda")
                loss = model(tokens, labels=tokens).loss
            else:
                loss = model(torch.empty(batch, 3, 224, 224, device="cuda")).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def largest_batch(model: str, allocator: str) -> str:
    flags, settings = ALLOCATORS[allocator]
    command = [Path(sys.executable).with_name("memfit"), "fit", "--json", *CARD, *flags]
    job = [sys.executable, __file__, "--train", model, "{batch}"]
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": settings, "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run([*command, "--", *job], env=environment, capture_output=True, text=True)
    answer = json.loads(result.stdout) if result.returncode == 0 else sys.exit(result.stderr)
    return f"{answer['batch_size']} ({len(answer['trials'])} trials)"


def main(models: list[str]) -> None:
    print(f"| Model | {' | '.join(ALLOCATORS)} |\n|{'---|' * (len(ALLOCATORS) + 1)}")
    with ThreadPoolExecutor(2) as runner:
        rows = {model: [runner.submit(largest_batch, model, name) for name in ALLOCATORS] for model in models}
        for model, cells in rows.items():
            print(f"| {model} | {' | '.join(cell.result() for cell in cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], int(sys.argv[3]))
    else:
        main(sys.argv[1:] or MODELS)
