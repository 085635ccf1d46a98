"""Searches a TRL fine-tune from a model's config alone, beside one dry run of it at the answer.

    .venv/bin/python benchmarks/language_models.py "$(scripts/environment finetuning)"

The job is `jobs/sft.py --four-bit`, on a Llama of 8 billion weights. Host memory is the highest sum of
proportional set sizes, and disk the most that the scratch folder and the caches took.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from large_jobs import TOOLS, host_bytes

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def disk_bytes(folder: Path) -> int:
    counted = subprocess.run(["du", "-sB1", folder], capture_output=True, check=False)
    return int(counted.stdout.split()[0])


def measure(folder: Path, command: list[str], batch: str) -> tuple[bytes, float]:
    job = [
        sys.argv[1],
        Path(__file__).resolve().parent / "jobs/sft.py",
        "model",
        "--four-bit",
        "--batch",
        batch,
    ]
    words = [TOOLS / "memfit", *command, "--gpu", "rtx-4090", "--no-weights", "--", *job]
    environment = {**os.environ, "TMPDIR": str(folder), "XDG_CACHE_HOME": str(folder / "caches")}
    started, memory, disk = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(words, cwd=folder, env=environment, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            memory, disk = max(memory, host_bytes(process)), max(disk, disk_bytes(folder))
            time.sleep(1)
        seconds = time.perf_counter() - started
        if process.returncode:
            sys.exit(f"{command[0]} ended with {process.returncode}")
        print(
            f"| {command[0]} | {batch} | {seconds:.0f} s | {memory / 2**30:.2f} GiB | {disk / 1e6:.0f} MB |"
        )
        output.seek(0)
        return output.read(), seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model").mkdir()
        (folder / "model" / "config.json").write_text(json.dumps(CONFIG))
        answer, search = measure(folder, ["fit", "--json"], "{batch}")
        _, dry_run = measure(folder, ["dry-run"], str(json.loads(answer)["batch_size"]))
        print(f"The search takes {search / dry_run:.2f} dry runs.")


if __name__ == "__main__":
    main()
