"""What a skipped step costs, and how long a search of 50,000 steps takes: `skipping.py [OTHER_MEMFIT]`.

A step's cost is the difference between the trials of a longer and a shorter run, over the steps between them.
The unit is the best of three dry runs of ResNet-50. Another build of memfit, if one is given, takes turns
with this one.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
CARD = ["--gpu", "rtx-4090", "--overhead", "0", "--fraction", "1"]
LONG_LOOP = """
import sys, torch
from torch import nn
model = nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(10)]).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(50_000):
    loss = model(torch.randn(int(sys.argv[1]), 128, 256, device="cuda")).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def timed(*command: Any) -> tuple[float, str]:
    started = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return time.perf_counter() - started, result.stdout


def step_milliseconds(memfit: str, steps: int, *loop: str) -> float:
    def trial_seconds(count: int) -> float:
        job = [sys.executable, HERE / "skipping_job.py", count, *loop]
        # A card with no room for a second copy spares the run that would count them.
        answer = json.loads(timed(memfit, "fit", "--json", *CARD, "--memory", "3200MiB", "--", *job)[1])
        assert answer["coverage"]["whole_run"]
        return float(answer["trials"][0]["seconds"])

    return (trial_seconds(steps + 100) - trial_seconds(100)) / steps * 1e3


def main(programs: list[str]) -> None:
    job = [sys.executable, HERE / "jobs" / "models.py", "--model", "resnet50", "--batch-size", "8"]
    unit = min(timed(programs[0], "dry-run", "--gpu", "rtx-4090", "--", *job)[0] for _ in range(3))
    print(f"A unit is {unit:.1f} s.\n\n| | " + " | ".join(programs) + " |\n|---|" + "--:|" * len(programs))
    for name, steps, loop in (
        ("", 6000, ()),
        (", with a norm of each gradient", 600, ("norm",)),
        (", with a moving average", 600, ("average",)),
    ):
        costs = [f"{step_milliseconds(program, steps, *loop):.2f} ms" for program in programs]
        print(f"| A skipped step{name} | {' | '.join(costs)} |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "long_loop.py")).write_text(LONG_LOOP)
        search = ["fit", *CARD, "--memory", "2GiB", "--", sys.executable, script, "{batch}"]
        units = [f"{timed(program, *search)[0] / unit:.1f} units" for program in programs]
    print(f"| A search of 50,000 steps | {' | '.join(units)} |")


if __name__ == "__main__":
    main([str(Path(sys.executable).with_name("memfit")), *sys.argv[1:]])
