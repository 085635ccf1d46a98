"""Compares `memfit.find_batch_size` with other batch finders on a 4 GiB null GPU.

    .venv/bin/python benchmarks/autobatch.py

The jobs train in float32: ResNet-50 and YOLOv8n (640 pixels, 8 boxes an image) with SGD, and ViT-B and
GPT-2 (256 tokens) with AdamW. The true largest batch is that of `memfit fit`, which runs each size in a
fresh process. memfit runs with `fraction=1` and Ultralytics' AutoBatch, which takes only YOLO models, with
0.99. Lightning's binary search and accelerate run at their defaults. Trials are in brackets.
"""

from __future__ import annotations

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

MEMFIT = str(Path(sys.executable).with_name("memfit"))
JOB = [sys.executable, str(Path(__file__).with_name("autobatch_job.py"))]
CARD = ["--gpu", "rtx-4090", "--memory", "4GiB", "--overhead", "0"]
MODELS = ["ResNet-50", "ViT-B", "GPT-2", "YOLOv8n"]
FINDERS = ["memfit", "ultralytics", "lightning", "accelerate"]


def output_of(*arguments: str) -> str:
    result = subprocess.run([MEMFIT, *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"memfit {' '.join(arguments)} failed:\n{result.stderr}")
    return result.stdout


def cell(found: dict[str, Any] | None, largest: int) -> str:
    if found is None:
        return "-"
    trials = f" ({found['trials']})" if "trials" in found else ""
    return f"{found['batch']}{trials}{', too large' if found['batch'] > largest else ''}"


def row(model: str) -> str:
    fit = ["fit", "--json", *CARD, "--fraction", "1", "--steps", "5"]
    largest = json.loads(output_of(*fit, "--", *JOB, model, "{batch}"))["batch_size"]
    finders = [name for name in FINDERS if name != "ultralytics" or model.startswith("YOLO")]
    found = json.loads(output_of("dry-run", *CARD, "--", *JOB, model, "find", *finders).splitlines()[-1])
    return f"| {model} | {largest} | " + " | ".join(cell(found.get(name), largest) for name in FINDERS) + " |"


def main() -> None:
    print("| Job | True largest | memfit | Ultralytics | Lightning | accelerate |")
    print("|---|---|---|---|---|---|")
    with ThreadPoolExecutor(2) as pool:
        for line in pool.map(row, sys.argv[1:] or MODELS):
            print(line, flush=True)


if __name__ == "__main__":
    main()
