"""Compares dry runs with peaks measured on a real H100, beside PyTorch's MemTracker.

    python -m venv /tmp/accuracy && /tmp/accuracy/bin/pip install -r benchmarks/requirements-accuracy.txt
    MEMFIT_SHARED=FOLDER python benchmarks/accuracy.py --python /tmp/accuracy/bin/python

FOLDER holds data/h100-peaks.csv and jobs/models.py. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import csv
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

MIB = 1 << 20
TARGET_PERCENT = 0.5
# Runs the script that follows it with fp16 as the default type.
IN_FP16 = (
    "import runpy, sys, torch; torch.set_default_dtype(torch.float16); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def dry_run(memfit: str, job: list[str]) -> tuple[int, int]:
    """The allocated and reserved peaks that the job itself prints."""
    command = [memfit, "dry-run", "--gpu", "h100", "--", *job]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    peaks = re.search(r"allocated=(\d+) reserved=(\d+)", result.stdout)
    if result.returncode != 0 or peaks is None:
        sys.exit(f"{shlex.join(command)} failed:\n{result.stderr}")
    return int(peaks[1]), int(peaks[2])


def label(arguments: list[str]) -> str:
    def value(flag: str) -> str:
        return arguments[arguments.index(flag) + 1]

    model = value("--model").partition(".")[0] if "_" in value("--model") else value("--model")
    recomputed = ", checkpointed" if "--checkpoint" in arguments else ""
    return f"{model}, {value('--batch-size')} x {value('--size')}, {value('--precision')}{recomputed}"


def percent_off(estimate: int | str, real: int) -> float | None:
    return 100 * (int(estimate) / real - 1) if estimate != "" else None


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="a Python with the pinned libraries")
    parser.add_argument("--only", default="", help="keep the rows whose arguments hold this text")
    parser.add_argument("--build-in-fp16", action="store_true", help="as the H100's fp16 runs did")
    options = parser.parse_args()
    memfit = shutil.which("memfit", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if memfit is None or "MEMFIT_SHARED" not in os.environ:
        parser.error("install memfit, and set MEMFIT_SHARED to the folder with the H100 figures")
    shared = Path(os.environ["MEMFIT_SHARED"])
    with (shared / "data/h100-peaks.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if options.only in row["arguments"]]
    if not rows:
        parser.error(f"no row holds {options.only!r}")

    headings = ["Job", "H100 allocated, MiB", "H100 reserved, MiB", "memfit, allocated", "memfit, reserved"]
    print_row(*headings, "MemTracker, allocated", "MemTracker, reserved")
    print_row("---", *["--:"] * 6)
    errors = []
    for row in rows:
        arguments = shlex.split(row["arguments"])
        real = int(row["peak_allocated_bytes"]), int(row["peak_reserved_bytes"])
        prelude = ["-c", IN_FP16] if options.build_in_fp16 and "fp16" in arguments else []
        seen = dry_run(memfit, [options.python, *prelude, str(shared / "jobs/models.py"), *arguments])
        errors.append(
            [*map(percent_off, seen, real), *(percent_off(row["memtracker_bytes"], r) for r in real)]
        )
        cells = ["" if error is None else f"{error:+.2f}%" for error in errors[-1]]
        print_row(label(arguments), *(f"{peak // MIB:,}" for peak in real), *cells)

    columns = [[abs(error) for error in column if error is not None] or [0.0] for column in zip(*errors)]
    for name, summary in (("Median error", statistics.median), ("Worst error", max)):
        print_row(f"**{name}**", "", "", *(f"**{summary(column):.2f}%**" for column in columns))
    return int(max(columns[0]) > TARGET_PERCENT or statistics.median(columns[1]) > TARGET_PERCENT)


if __name__ == "__main__":
    sys.exit(main())
