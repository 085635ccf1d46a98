"""Compares dry runs with the peaks of a real H100, which it reads from the table in docs/accuracy.md.

    scripts/accuracy [--only gpt2 "t5-large, 4"]

That script sets up memfit and the jobs' libraries, and passes its arguments on. This prints the table with
fresh figures for memfit. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEMFIT = Path(sys.executable).with_name("memfit")
TARGET_PERCENT = 0.5
JOB = re.compile(r"([\w.-]+), (\d+) x (\d+), (\w+)(, checkpointed)?")


def documented_table() -> list[list[str]]:
    """The cells of the page's first table: a job, the H100's two peaks in MiB, and errors against them."""
    table = re.search(r"^(\|.*\n)+", (HERE.parent / "docs/accuracy.md").read_text(), re.M)
    assert table, "docs/accuracy.md has no table"
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines()]


def job_arguments(label: str) -> list[str]:
    job = JOB.fullmatch(label)
    assert job, f"{label!r} does not name a job"
    return [*job.groups()[:4], *(["--checkpointed"] if job[5] else [])]


def peaks_in_mib(job: list[str]) -> list[int]:
    """The allocated and reserved peaks that the job itself prints, rounded down as the table's are."""
    command = [str(MEMFIT), "dry-run", "--gpu", "h100", "--", *job]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{shlex.join(command)} failed:\n{result.stderr}")
    return [peak >> 20 for peak in json.loads(result.stdout)]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, help="a Python with requirements/accuracy.txt")
    parser.add_argument("--only", nargs="+", default=[""], help="keep the jobs whose name holds such a text")
    options = parser.parse_args()
    headings, rule, *rows = documented_table()
    jobs = [row for row in rows if not row[0].startswith("**")]
    chosen = [row for row in jobs if any(text in row[0] for text in options.only)]
    if not chosen:
        parser.error("--only matches no job in docs/accuracy.md")
    script = [options.python, str(HERE / "accuracy_job.py")]

    print_row(*headings)
    print_row(*rule)
    table = []
    for label, allocated, reserved, _, _, *of_memtracker in chosen:
        real = [int(cell.replace(",", "")) for cell in (allocated, reserved)]
        seen = peaks_in_mib([*script, *job_arguments(label)])
        errors = [f"{ours / theirs - 1:+.2%}" for ours, theirs in zip(seen, real)]
        print_row(label, allocated, reserved, *errors, *of_memtracker)
        table.append([*errors, *of_memtracker])

    columns = [[abs(float(cell[:-1])) for cell in column if cell] or [0.0] for column in zip(*table)]
    for name, summary in (("Median error", statistics.median), ("Worst error", max)):
        print_row(f"**{name}**", "", "", *(f"**{summary(column):.2f}%**" for column in columns))
    # The target for reserved memory is on the median of the whole table.
    misses_reserved = chosen == jobs and statistics.median(columns[1]) > TARGET_PERCENT
    return int(max(columns[0]) > TARGET_PERCENT or misses_reserved)


if __name__ == "__main__":
    sys.exit(main())
