"""Times `memfit fit` on projects that you have checked out: `projects.py LIST.json [NAME...]`.

The list maps each name to its `folder`, memfit's `flags`, and its `command` with `{batch}`. A project's
start-up is a dry run, at its `smallest` batch or 2, up to the end of its first backward pass. The first
answer is the first that the terminal shows. A unit is the best of two dry runs of ResNet-50. `MEMFIT_PROGRAM`
names another build of memfit.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MEMFIT = os.environ.get("MEMFIT_PROGRAM") or str(Path(sys.executable).with_name("memfit"))
UNIT = [sys.executable, str(Path(__file__).parent / "jobs" / "models.py"), "--model", "resnet50"]
ENDS_AT_THE_FIRST_STEP = """
import os, torch
backward = torch.autograd.backward
ends = lambda: torch.cuda.max_memory_allocated() and os._exit(0)
torch.autograd.backward = lambda *args, **kwargs: (backward(*args, **kwargs), ends())
"""


def dry_run_seconds(words: list[str], **options: Any) -> float:
    started = time.perf_counter()
    subprocess.run([MEMFIT, "dry-run", *words], capture_output=True, check=True, **options)
    return time.perf_counter() - started


def measure(project: dict[str, Any], unit: float) -> str:
    words = [*shlex.split(project["flags"]), "--", *shlex.split(project["command"])]
    with tempfile.TemporaryDirectory() as hooks:
        Path(hooks, "sitecustomize.py").write_text(ENDS_AT_THE_FIRST_STEP)
        smallest = [word.replace("{batch}", str(project.get("smallest", 2))) for word in words]
        start_up = dry_run_seconds(smallest, cwd=project["folder"], env={**os.environ, "PYTHONPATH": hooks})
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        command = [MEMFIT, "fit", "--json", *words]
        with subprocess.Popen(
            command, cwd=project["folder"], stdout=output, stderr=subprocess.PIPE
        ) as search:
            times = [time.perf_counter() - started for line in search.stderr or () if b"so far:" in line]
        final = time.perf_counter() - started
        output.seek(0)
        answer = json.load(output)
    first = min(times, default=final)
    cells = [
        answer.get("batch_size"),
        len(answer.get("trials", ())),
        f"{start_up:.1f} s",
        f"{first:.1f} s ({first / start_up:.1f}x)",
        f"{final:.0f} s ({final / unit:.1f})",
        answer["error"]["message"] if "error" in answer else "; ".join(answer["reasons"]) or "No",
    ]
    return " | ".join(map(str, cells))


def main(listed: str, *names: str) -> None:
    projects = json.loads(Path(listed).read_text())
    unit = min(dry_run_seconds(["--gpu", "rtx-4090", "--", *UNIT, "--batch-size", "8"]) for _ in range(2))
    print(f"A unit is {unit:.1f} s.\n")
    print("| Project | Batch | Trials | Start-up | First answer | Final answer (units) | Provisional |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name in names or projects:
        try:
            print(f"| {name} | {measure(projects[name], unit)} |", flush=True)
        except subprocess.CalledProcessError as error:
            print(f"| {name} | Its dry run failed: {error.stderr.decode()[-300:]!r} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
