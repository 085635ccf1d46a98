"""The time that `memfit run --limit` adds to allocations, kernel launches and start-up.

On the null GPU. Each figure is the same program with and without the limit, in one dry run.

- Calls: limit_calls.c, with 1,000 blocks live. CPU time of the thread, the best of 15 rounds of 20,000
  calls, and the best of 3 alternating runs. The limit asks the driver for the thread's context and for a
  pool's figures, and a real driver may answer more slowly than the null GPU.
- Start-up: wall time from start to exit, the median of 41 alternating runs. It includes NVML, admission
  and the report. A real NVML takes longer to start, most of all without persistence mode.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MEMFIT = str(Path(sys.executable).with_name("memfit"))
STARTS = {"plain": [], "limited": [MEMFIT, "run", "--limit", "4GiB", "--"]}


def output(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def row(label: str, figures: dict[str, float], unit: str) -> None:
    plain, limited = figures["plain"], figures["limited"]
    print(f"| {label} | {plain:.0f} {unit} | {limited:.0f} {unit} | {round(limited - plain)} {unit} |")


def measure(calls: str) -> None:
    print("| | Without | With the limit | Added |\n|---|---|---|---|")
    best: dict[str, dict[str, float]] = {}
    for name, start in list(STARTS.items()) * 3:
        for line in output([*start, calls]).splitlines():
            label, nanoseconds = line.split("\t")
            figures = best.setdefault(label, {})
            figures[name] = min(float(nanoseconds), figures.get(name, float("inf")))
    for label, figures in best.items():
        row(label, figures, "ns")

    for label, command in [
        ("Start-up of `true`", ["true"]),
        ("Start-up of Python", [sys.executable, "-c", "pass"]),
    ]:
        times: dict[str, list[float]] = {name: [] for name in STARTS}
        for name, start in list(STARTS.items()) * 41:
            started = time.perf_counter()
            output([*start, *command])
            times[name].append(1000 * (time.perf_counter() - started))
        row(label, {name: statistics.median(each) for name, each in times.items()}, "ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        calls = os.path.join(folder, "calls")
        subprocess.run(["cc", "-O2", "-o", calls, ROOT / "benchmarks" / "limit_calls.c", "-ldl"], check=True)
        print(output([MEMFIT, "dry-run", "--gpu", "t4", "--", sys.executable, __file__, calls]), end="")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        main()
