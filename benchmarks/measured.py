"""Holds memfit to the figures in published.md, which others measured on real cards.

    measured.py t4 | cnn | generation | finetuning | peft | torchtitan    dry runs, against the cards
    measured.py ladder                      answers of `fit`, against the batches that ran and failed

Each table's job runs with the libraries that the figures were measured with, where those differ in what they
allocate. The cards' versions of PyTorch kept cuBLAS's workspace between products, so newer ones are told to.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEMFIT = Path(sys.executable).with_name("memfit")
Row = dict[str, str]
Results = Iterator[tuple[Row, str]]


@dataclass
class Table:
    job: str
    # A name in requirements/, if not the tests' own libraries.
    libraries: str | None = None
    variables: dict[str, str] = field(default_factory=dict)


TITAN = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "TORCH_NCCL_AVOID_RECORD_STREAMS": "1"}
TABLES = {
    "t4": Table("t4_train.py"),
    "cnn": Table("hf_vision_infer.py"),
    "generation": Table("gpt2_generate.py", "transformers452"),
    "finetuning": Table("qwen_sft.py", "transformers512"),
    "peft": Table("peft_method.py"),
    "torchtitan": Table("llama_fsdp.py", variables=TITAN),
    "ladder": Table("timm_step.py", "accuracy"),
}


def published(name: str) -> list[Row]:
    section = (HERE / "published.md").read_text().split(f"\n## {name}\n")[1].split("\n## ")[0]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    headings, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(headings, row)) for row in rows]


def run_each(table: Table, rows: list[Row], command: list[str], extra: list[str]) -> Results:
    """Each row with the output for it. Nothing is timed, so two run at once."""
    python = sys.executable
    if table.libraries:
        python = subprocess.check_output(
            [HERE.parent / "scripts/environment", table.libraries], text=True
        ).strip()
    environment = {**os.environ, "TORCH_CUBLAS_WORKSPACE_CACHE": "1", **table.variables}

    def run(row: Row) -> str:
        ranks = int(row.get("Ranks", 1))
        torchrun = [
            "-m",
            "torch.distributed.run",
            f"--nnodes={-(-ranks // 8)}",
            f"--nproc-per-node={min(ranks, 8)}",
        ]
        job = [python, *torchrun * (ranks > 1), HERE / "jobs" / table.job, *row["Arguments"].split(), *extra]
        words = [MEMFIT, *command, "--gpu", row["Card"], "--", *job]
        result = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
        return result.stdout.strip() or sys.exit(f"{row['Arguments']} failed:\n{result.stderr}")

    with ThreadPoolExecutor(2) as pool:
        yield from zip(rows, pool.map(run, rows))


def peaks(results: Results) -> None:
    errors: dict[str, list[float]] = {"Allocated": [], "Reserved": []}
    for row, output in results:
        cells = []
        if row.get("Failure") or output.startswith("fails"):
            cells = [f"the card: {row.get('Failure') or 'runs'}", f"memfit: {output}"]
        for kind, seen in zip(errors, [] if cells else output.split()):
            if row.get(kind):
                error = int(seen) / 2**20 / float(row[kind]) - 1
                cells.append(f"{kind.lower()} {error:+.2%}")
                # At batch 1 the peaks are a few MiB of weights and workspaces.
                if kind == "Reserved" or not row["Arguments"].endswith("--batch-size 1"):
                    errors[kind].append(error)
        print(row["Card"], row["Arguments"], *cells, sep=" | ", flush=True)
    for kind, found in errors.items():
        if found:
            spread = f"{min(found):+.2%} to {max(found):+.2%}"
            print(
                f"{kind}: {statistics.median(map(abs, found)):.2%} at the median, {spread}, {len(found)} rows"
            )


def ladder(results: Results) -> None:
    counts = dict.fromkeys(["no answer", "too large", "refuses what ran", "between"], 0)
    for row, output in results:
        answer, fitted, failed = json.loads(output), int(row["Ran"]), int(row["Failed"])
        batch = answer.get("batch_size")
        verdict = list(counts)[0 if not batch else 1 if batch >= failed else 2 if batch < fitted else 3]
        counts[verdict] += 1
        limit = answer.get("limited_by") or answer.get("error")
        print(row["Card"], row["Arguments"], fitted, failed, batch, limit, verdict, sep=" | ", flush=True)
    print(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--only", default="", help="keep the rows whose arguments hold this text")
    options, flags = parser.parse_known_args()
    table, rows = TABLES[options.table], published(options.table)
    rows = [row for row in rows if options.only in row["Arguments"]]
    if options.table == "ladder":
        ladder(run_each(table, rows, ["fit", "--json", *flags], ["--batch-size", "{batch}"]))
    else:
        peaks(run_each(table, rows, ["dry-run", *flags], []))


if __name__ == "__main__":
    main()
