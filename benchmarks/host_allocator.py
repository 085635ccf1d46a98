"""Times PyTorch on the CPU under memfit's pool, glibc, tcmalloc, tuned jemalloc and mimalloc.

The peers are preloaded, and come from Debian's libtcmalloc-minimal4, libjemalloc2 and libmimalloc2.0.
The pool is `memfit.install()`. For each workload and thread count, every allocator gets a fresh process,
and they take single steps in turn, in a shuffled order: 2 to warm up, then 4 that count.

Time is the median step. Beside it is the range of the step-by-step ratios to the pool, which shows the
noise. Memory is the growth of the peak resident size from before the model is built, without pages of
files, against the peak of live tensors as the pool counts it.

The image models take batches of 16: ResNet-18 at 160 pixels, and the others at 224. GPT-2 has 4 layers
of width 256, 16,384 tokens, and batches of 4 whose length changes at each step, from 56 to 256.
It all takes about 6 minutes.
"""

import argparse
import ctypes.util
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

JEMALLOC_TUNING = (
    "oversize_threshold:1,background_thread:true,metadata_thp:auto,dirty_decay_ms:-1,muzzy_decay_ms:-1"
)
PRELOADS = {"memfit": None, "glibc": None, "tcmalloc": "tcmalloc_minimal", "jemalloc": "jemalloc"}
PRELOADS["mimalloc"] = "mimalloc"
WORKLOADS = ["resnet18-train", "mobilenetv2-train", "resnet50-infer", "gpt2-train"]
LENGTHS = [120, 200, 56, 256, 88, 176, 232, 144]
WARM_UP_STEPS = 2
MIB = 1 << 20

Server = subprocess.Popen[str]
Steps = list[dict[str, float]]


def make_step(workload: str) -> Callable[[int], object]:
    import torch
    from torchvision import models
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    if workload == "resnet50-infer":
        model = models.resnet50().eval().requires_grad_(False)
        return lambda _: model(torch.randn(16, 3, 224, 224))
    if workload == "gpt2-train":
        model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=16384))
        optimizer = torch.optim.AdamW(model.parameters())

        def loss(step: int) -> torch.Tensor:
            tokens = torch.randint(16384, (4, LENGTHS[step % len(LENGTHS)]))
            return model(tokens, labels=tokens).loss
    else:
        model, side = (
            (models.resnet18(), 160) if workload == "resnet18-train" else (models.mobilenet_v2(), 224)
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        def loss(_: int) -> torch.Tensor:
            logits = model(torch.randn(16, 3, side, side))
            return torch.nn.functional.cross_entropy(logits, torch.randint(1000, (16,)))

    def train(step: int) -> None:
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()

    return train


def status_bytes(name: str) -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith(name))


def take_steps(allocator: str, workload: str, threads: int) -> None:
    """Takes a step for each line of input, until an empty one."""
    import memfit
    import torch
    from memfit._probe import pool

    torch.set_num_threads(threads)
    resident_before = status_bytes("RssAnon")
    if allocator == "memfit":
        memfit.install()
    step = make_step(workload)
    print("{}", flush=True)
    while number := sys.stdin.readline().strip():
        faults, started = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        step(int(number))
        figures = {
            "seconds": time.perf_counter() - started,
            "faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults,
            "growth": status_bytes("VmHWM") - status_bytes("RssFile") - resident_before,
            "live": pool.statistics().peak_requested_bytes,
        }
        print(json.dumps(figures), flush=True)


def serve(allocator: str) -> None:
    """Imports once, and forks for each workload."""
    import torchvision.models  # noqa: F401
    from transformers import GPT2LMHeadModel  # noqa: F401

    while order := sys.stdin.readline().split():
        if os.fork() == 0:
            take_steps(allocator, order[0], int(order[1]))
            os._exit(0)
        if os.wait()[1] != 0:
            sys.exit(f"{order[0]} failed under {allocator}")
        print("{}", flush=True)


def start(allocator: str) -> Server:
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    if PRELOADS[allocator]:
        library = ctypes.util.find_library(PRELOADS[allocator])
        environment["LD_PRELOAD"] = library or sys.exit(f"{allocator} is not installed; see --help")
        environment["MALLOC_CONF"] = JEMALLOC_TUNING
    command = [sys.executable, __file__, "--serve", allocator]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )


def ask(server: Server, line: object) -> dict[str, float]:
    print(line, file=server.stdin, flush=True)
    return json.loads(server.stdout.readline() or sys.exit(1))


def measure(servers: dict[str, Server], workload: str, threads: int, rounds: int) -> dict[str, Steps]:
    steps = {allocator: [] for allocator in servers}
    for server in servers.values():
        ask(server, f"{workload} {threads}")
    for step in range(WARM_UP_STEPS + rounds):
        for allocator in random.Random(step).sample(list(servers), len(servers)):
            steps[allocator].append(ask(servers[allocator], step))
    for server in servers.values():
        ask(server, "")
    return {allocator: taken[WARM_UP_STEPS:] for allocator, taken in steps.items()}


def seconds_cell(steps: Steps, pool_steps: Steps) -> str:
    ratios = [step["seconds"] / ours["seconds"] for step, ours in zip(steps, pool_steps)]
    spread = "" if steps is pool_steps else f" ({min(ratios):.2f}-{max(ratios):.2f}x)"
    return f"{statistics.median(step['seconds'] for step in steps):.2f}{spread}"


def growth_cell(steps: Steps, pool_steps: Steps) -> str:
    return f"{steps[-1]['growth'] / MIB:.0f} ({steps[-1]['growth'] / pool_steps[-1]['live']:.2f}x)"


def faults_cell(steps: Steps, _pool_steps: Steps) -> str:
    return f"{statistics.median(step['faults'] for step in steps):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=list(PRELOADS)[1:], default=list(PRELOADS)[1:])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve)

    servers = {allocator: start(allocator) for allocator in ["memfit", *arguments.peers]}
    cases = [(workload, threads) for workload in arguments.workloads for threads in arguments.threads]
    results = {case: measure(servers, *case, arguments.rounds) for case in cases}
    for server in servers.values():
        server.communicate()
    for title, cell in [
        ("Seconds per step (ratio to memfit)", seconds_cell),
        ("Growth of resident memory in MiB (ratio to live tensors)", growth_cell),
        ("Page faults per step", faults_cell),
    ]:
        print(f"\n{title}\n\n| Workload | Threads | {' | '.join(servers)} |\n|{'---|' * (len(servers) + 2)}")
        for (workload, threads), steps in results.items():
            cells = " | ".join(cell(taken, steps["memfit"]) for taken in steps.values())
            print(f"| {workload} | {threads} | {cells} |")


if __name__ == "__main__":
    main()
