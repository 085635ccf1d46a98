"""What a skipped step costs, and how long a search of 50,000 steps takes: `skipping.py [OTHER_MEMFIT]`.

A step's cost is the job's own CPU time, over its steps after the first 100. The unit is the best of two dry
runs of ResNet-50. Another build of memfit, if one is given, has its steps timed beside this one's.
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
CARD = ["--gpu", "h100", "--overhead", "0", "--fraction", "1"]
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


def step_milliseconds(memfit: str, steps: int, loop: str) -> float:
    job = [sys.executable, HERE / "skipping_job.py", steps, "{loop}"]
    # As a variant, it runs just once.
    answer = json.loads(timed(memfit, "fit", "--json", *CARD, "--vary", f"loop={loop}", "--", *job)[1])
    return float(answer["variants"][0]["peak_allocated_bytes"] - (16 << 30)) / (100 << 20)


def main(programs: list[str]) -> None:
    job = [sys.executable, HERE / "jobs" / "models.py", "--model", "resnet50", "--batch-size", "8"]
    unit = min(timed(programs[0], "dry-run", "--gpu", "rtx-4090", "--", *job)[0] for _ in range(2))
    print("| Loop over the weights | " + " | ".join(programs) + " |\n|---|" + "--:|" * len(programs))
    for loop, steps in (("none", 1600), ("norm", 250), ("average", 250)):
        costs = [f"{step_milliseconds(program, steps, loop):.2f} ms" for program in programs]
        print(f"| {loop} | {' | '.join(costs)} |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "long_loop.py")).write_text(LONG_LOOP)
        seconds, _ = timed(
            programs[0], "fit", *CARD, "--memory", "2GiB", "--", sys.executable, script, "{batch}"
        )
    print(f"A search of 50,000 steps: {seconds:.0f} s, or {seconds / unit:.1f} units of {unit:.1f} s.")


if __name__ == "__main__":
    main([str(Path(sys.executable).with_name("memfit")), *sys.argv[1:]])
