"""Four Ray actors on one card, each held to its quarter. One is greedy, and fails alone.

Without a card: memfit dry-run --gpu t4 -- python examples/ray_quarters.py
"""

from __future__ import annotations

import os
import shlex
import sys

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray

# `num_gpus` only tells Ray where to place an actor. Starting its worker under memfit makes the quarter hold.
WORKER = shlex.join([sys.executable, "-m", "memfit", "run", "--limit", "25%", "--", sys.executable])


@ray.remote(num_cpus=0, num_gpus=0.25, runtime_env={"py_executable": WORKER})
class Model:
    def __init__(self) -> None:
        self.tensors: list[object] = []

    def load(self, gib: int) -> str:
        import torch

        try:
            for _ in range(gib):
                self.tensors.append(torch.empty(1 << 30, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            return f"out of memory at {len(self.tensors)} GiB"
        return f"holds {len(self.tensors)} GiB"


if __name__ == "__main__":
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    greedy, *others = [Model.remote() for _ in range(4)]
    print("greedy:", ray.get(greedy.load.remote(1000)))
    for answer in ray.get([model.load.remote(3) for model in others]):
        print("neighbour:", answer)
