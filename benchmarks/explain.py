"""Times the whole of `memfit explain --html` on large snapshots, beside Python's `pickle.load` alone.

    .venv/bin/python benchmarks/explain.py [MILLIONS_OF_EVENTS ...]      # 1 and 10 by default

A small transformer trains on the null GPU until PyTorch has recorded about a million events with their Python
stacks. A longer snapshot repeats those steps, with an object of its own for each event. Each tool runs in a
fresh process, and the fastest run counts: of three, or for a long snapshot of one. Memory is the peak
resident size. Making and loading ten million events takes Python about 6 GiB.
"""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEMFIT = os.environ.get("MEMFIT", str(Path(sys.executable).with_name("memfit")))
RECORD = """
import pickle, sys, torch
layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 12).cuda()
optimizer = torch.optim.AdamW(model.parameters())
def step():
    model(torch.randn(32, 256, 512, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
for _ in range(5):
    step()
torch.cuda.memory._record_memory_history("all", "alloc", "python", 2_000_000)
step()
for _ in range(1_000_000 // len(torch.cuda.memory._snapshot()["device_traces"][0])):
    step()
pickle.dump(torch.cuda.memory._snapshot(), sys.stdout.buffer)
"""
LOAD = "import os, pickle, sys; snapshot = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


def repeat(source: str, target: str, times: int) -> None:
    snapshot = pickle.loads(Path(source).read_bytes())
    events = snapshot["device_traces"][0]
    snapshot["device_traces"][0] = [
        {**event, "frames": list(event["frames"])} if "frames" in event else dict(event)
        for _ in range(times)
        for event in events
    ]
    with open(target, "wb") as file:
        pickle.dump(snapshot, file)


def measure(*command: str | Path) -> tuple[float, float, bytes]:
    """Seconds, peak MiB and standard output."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed with wait status {status}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output


def report(snapshot: Path, runs: int) -> None:
    page = snapshot.with_suffix(".html")
    seconds, mib, output = min(
        measure(MEMFIT, "explain", "--json", "--html", page, snapshot) for _ in range(runs)
    )
    peer_seconds, peer_mib, _ = min(measure(sys.executable, "-c", LOAD, snapshot) for _ in range(runs))
    (device,) = json.loads(output)["devices"]
    if not device["replay"]["exact"]:
        sys.exit("the replay was not exact, so it stopped early")
    print(
        f"| {device['events']:,} | {snapshot.stat().st_size / 1e6:,.0f} MB | {seconds:.2f} s, {mib:,.0f} MiB "
        f"| {peer_seconds:.2f} s, {peer_mib:,.0f} MiB | {peer_seconds / seconds:.1f}x | {mib / peer_mib:.0%} "
        f"| {page.stat().st_size / 1e6:.2f} MB |",
        flush=True,
    )


def main(millions: list[int]) -> None:
    print("| Events | File | `memfit explain` | `pickle.load` | Speed | Memory | Page |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        recorded = Path(folder, "recorded.pickle")
        with recorded.open("wb") as file:
            job = [MEMFIT, "dry-run", "--gpu", "rtx-4090", "--", sys.executable, "-c", RECORD]
            subprocess.run(job, stdout=file, check=True)
        for times in millions:
            if times == 1:
                report(recorded, runs=3)
                continue
            # In a process of its own, since a child's peak size starts from its parent's.
            longer = Path(folder, "longer.pickle")
            subprocess.run([sys.executable, __file__, "--repeat", recorded, longer, str(times)], check=True)
            report(longer, runs=1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--repeat"]:
        repeat(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main([int(word) for word in sys.argv[1:]] or [1, 10])
