"""Times a whole `memfit fit` beside one dry run of the same job, and beside other batch finders.

    .venv/bin/python benchmarks/search.py

The job is jobs/models.py. The other finders run unmodified on the same null card.
"""

from __future__ import annotations

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

MEMFIT = str(Path(sys.executable).with_name("memfit"))
MODELS = str(Path(__file__).resolve().parent / "jobs/models.py")
CARD = ["--gpu", "rtx-4090", "--memory", "8GiB", "--overhead", "0"]
JOBS = {
    "ResNet-50": ["--model", "resnet50"],
    "GPT-2, 512 tokens, autocast": ["--model", "gpt2", "--size", "512", "--precision", "autocast"],
}
LARGE_JOB = ["--model", "gemma-2b", "--size", "512", "--precision", "autocast", "--batch-size", "10"]


def timed(*command: str) -> tuple[float, str]:
    started = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return time.perf_counter() - started, result.stdout


def compare(name: str, arguments: list[str]) -> None:
    job = [sys.executable, MODELS, *arguments, "--batch-size"]
    search_seconds, output = timed(MEMFIT, "fit", "--json", *CARD, "--fraction", "1", "--", *job, "{batch}")
    answer = json.loads(output)
    dry_run_seconds, _ = timed(MEMFIT, "dry-run", *CARD, "--", *job, str(answer["batch_size"]))
    peers = [sys.executable, str(Path(__file__).with_name("search_peers.py")), MODELS, *arguments]
    _, output = timed(MEMFIT, "dry-run", *CARD, "--", *peers)
    found = json.loads(output.splitlines()[-1])
    cells = [
        name,
        f"{answer['batch_size']} ({len(answer['trials'])})",
        *(f"{found[peer]['batch']} ({found[peer]['trials']})" for peer in ("lightning", "accelerate")),
        f"{search_seconds:.1f} s",
        f"{dry_run_seconds:.1f} s",
        f"{search_seconds / dry_run_seconds:.2f}",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)


def asking_cudnn(precision: str) -> None:
    """The best of three searches each, in turn. With `--workspace`, the library is not asked."""
    job = [sys.executable, MODELS, *JOBS["ResNet-50"], "--precision", precision, "--batch-size", "{batch}"]
    turns = [
        [timed(MEMFIT, "fit", "--json", *CARD, *flags, "--", *job) for flags in ([], ["--workspace", "0"])]
        for _ in range(3)
    ]
    asking, silent = map(min, zip(*turns))
    cells = [f"{seconds:.1f} s ({len(json.loads(output)['trials'])})" for seconds, output in (asking, silent)]
    print(
        f"ResNet-50, {precision}: {cells[0]} asking cuDNN, {cells[1]} not, {asking[0] / silent[0] - 1:+.0%}"
    )


def host_memory() -> None:
    report_peak = (
        "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__');"
        "print(open('/proc/self/status').read())"
    )
    job = [sys.executable, "-c", report_peak, MODELS, *LARGE_JOB]
    _, output = timed(MEMFIT, "dry-run", "--gpu", "h100", "--", *job)
    reserved, resident = (
        int(re.findall(pattern, output)[0]) for pattern in (r"reserved=(\d+)", r"VmHWM:\s+(\d+)")
    )
    print(f"Gemma 2B: {reserved / 2**30:.1f} GiB on the null GPU, {resident / 2**20:.2f} GiB of host memory")


def main() -> None:
    print("| Job | memfit: batch (trials) | Lightning | accelerate | Search | One dry run | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for name, arguments in JOBS.items():
        compare(name, arguments)
    print()
    asking_cudnn("fp32")
    asking_cudnn("autocast")
    host_memory()
    print(f"memfit --help: {statistics.median(timed(MEMFIT, '--help')[0] for _ in range(21)) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
