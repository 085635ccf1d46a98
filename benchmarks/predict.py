"""Measures `memfit.predict` on the CPU, with DistilBERT fine-tuned on SST-2.

    .venv/bin/python benchmarks/predict.py

Memory: the peak of live tensors in memfit's pool, above the model, for batches of two texts of 8 tokens.
The peer is a loop that appends each batch's logits without `no_grad`; it gets 10 and 40 batches only.
Speed: 192 texts of log-normal length (median 24 tokens, at most 256), in arrival order in batches of 32
and grouped under 1,024 tokens. The two take turns three times, and the best time of each counts.
"""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import memfit
import torch
from memfit._probe import pool
from transformers import AutoModelForSequenceClassification

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
COLLATE = memfit.PadCollate(mask=True)


def texts(lengths: list[int]) -> list[dict[str, list[int]]]:
    draws = random.Random(0)
    return [{"input_ids": [101, *draws.choices(range(2000, 20000), k=length - 2), 102]} for length in lengths]


def plain_loop(model: Any, samples: list[Any], batch_size: int) -> torch.Tensor:
    starts = range(0, len(samples), batch_size)
    return torch.cat([model(**COLLATE(samples[start : start + batch_size])).logits for start in starts])


def speed(model: Any) -> None:
    draws = random.Random(0)
    samples = texts([min(256, max(3, round(24 * draws.lognormvariate(0, 0.8)))) for _ in range(192)])
    ways: dict[str, Callable[[], torch.Tensor]] = {
        "Plain loop, arrival order": torch.no_grad()(lambda: plain_loop(model, samples, 32)),
        "`predict`, grouped by length": lambda: (
            memfit.predict(model, samples, max_tokens=1024, collate_fn=COLLATE, progress=False).outputs.logits
        ),
    }
    seconds, logits = dict.fromkeys(ways, float("inf")), {}
    for _ in range(3):
        for name, run in ways.items():
            started = time.perf_counter()
            logits[name] = run()
            seconds[name] = min(seconds[name], time.perf_counter() - started)
    plain = next(iter(ways))
    print("| 192 texts | Time | Speed-up | Largest difference in a logit |\n|---|---|---|---|")
    for name in ways:
        difference = float((logits[name] - logits[plain]).abs().max())
        print(f"| {name} | {seconds[name]:.2f} s | {seconds[plain] / seconds[name]:.2f} | {difference:.0e} |")


def memory(model: Any) -> None:
    memfit.install()
    print("| Run | Batches | Peak | Results |\n|---|---|---|---|")
    for name, batches in [
        ("`predict`", 10),
        ("`predict`", 1000),
        ("Loop with a graph", 10),
        ("Loop with a graph", 40),
    ]:
        samples, before = texts([8] * 2 * batches), pool.statistics().live_bytes
        pool.reset_peaks()
        if name == "`predict`":
            size = memfit.predict(
                model, samples, batch_size=2, collate_fn=COLLATE, progress=False
            ).outputs.logits.nbytes
        else:
            size = plain_loop(model, samples, 2).nbytes
        peak = pool.statistics().peak_live_bytes - before
        print(f"| {name} | {batches:,} | {peak / 1024:,.0f} KiB | {size / 1024:.1f} KiB |", flush=True)


if __name__ == "__main__":
    distilbert = AutoModelForSequenceClassification.from_pretrained(MODEL)
    speed(distilbert)
    print()
    memory(distilbert)
