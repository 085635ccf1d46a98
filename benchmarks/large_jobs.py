"""Times `memfit fit` on Llamas in bf16 with AdamW, and samples the host memory of all its processes.

Each model is built on the CPU and takes five steps of 512 tokens a sample. Host memory is the
highest sum of proportional set sizes, read five times a second. Pass row numbers to run only those.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

TOOLS = Path(sys.executable).parent
LLAMA = str(Path(__file__).parent.parent / "tests/jobs/llama.py")
EIGHT = [str(TOOLS / "torchrun"), "--nproc-per-node", "8"]
ROWS = [
    ("7B, one card", [sys.executable, LLAMA, "--size", "7b"], "{batch}"),
    ("7B, FSDP2 on 8", [*EIGHT, LLAMA, "--size", "7b", "--wrap", "fsdp2"], "{batch}"),
    ("70B, FSDP2 on 64", [*EIGHT, "--nnodes", "8", LLAMA, "--size", "70b", "--wrap", "fsdp2"], "1"),
    ("70B, FSDP2 on 64", [*EIGHT, "--nnodes", "8", LLAMA, "--size", "70b", "--wrap", "fsdp2"], "{batch}"),
]


def host_bytes(root: psutil.Process) -> int:
    total = 0
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(name: str, job: list[str], batch: str) -> None:
    started, peak = time.perf_counter(), 0
    fit = [str(TOOLS / "memfit"), "fit", "--json", "--gpu", "h100", "--", *job, "--batch-size", batch]
    process = psutil.Popen(fit, stdout=subprocess.PIPE)
    while process.poll() is None:
        peak = max(peak, host_bytes(process))
        time.sleep(0.2)
    seconds, answer = time.perf_counter() - started, json.load(process.stdout)
    if "error" in answer:
        sys.exit(answer["error"]["message"])
    question = "Largest batch?" if batch == "{batch}" else f"Does {batch} fit?"
    cells = [name, question, answer["batch_size"] or answer["verdict"], len(answer["trials"])]
    print("|", " | ".join(map(str, cells)), f"| {seconds:.0f} s | {peak / 2**30:.2f} GiB |", flush=True)


def main() -> None:
    print("| Llama on H100s | Question | Answer | Trials | Time | Host memory |\n|---|---|--:|--:|--:|--:|")
    for index in map(int, sys.argv[1:] or range(len(ROWS))):
        measure(*ROWS[index])


if __name__ == "__main__":
    main()
