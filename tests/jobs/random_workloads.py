"""Drives PyTorch's allocator with seeded random requests, and prints its snapshots and its own peaks.

Every mix of expandable segments, a full card and a late start is run for each seed, as one line of JSON.
"""

import base64
import gzip
import itertools
import json
import pickle
import random
import sys

import torch

MIB = 1 << 20
PEAKS = {"requested": "requested_bytes", "allocated": "allocated_bytes", "reserved": "reserved_bytes"}


def size(rng):
    kind = rng.random()
    if kind < 0.4:
        # A few recurring sizes make ties between free blocks.
        return rng.choice([512, 65536, MIB, MIB + 1, 4 * MIB, 10 * MIB, 12 * MIB, 20 * MIB])
    return rng.randrange(1, MIB if kind < 0.6 else 12 * MIB if kind < 0.9 else 90 * MIB)


def play(rng, live, streams, count, most_live):
    for _ in range(count):
        roll = rng.random()
        if roll < 0.01:
            torch.cuda.empty_cache()
        elif live and (roll < 0.4 or len(live) > most_live):
            tensor = live.pop(rng.randrange(len(live)))
            if rng.random() < 0.15:
                tensor.record_stream(rng.choice(streams))
            del tensor
        else:
            with torch.cuda.stream(rng.choice(streams)):
                try:
                    live.append(torch.empty(size(rng), dtype=torch.uint8, device="cuda"))
                except torch.cuda.OutOfMemoryError:
                    del live[: len(live) // 4]


def main(seeds):
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    for expandable, full, late, seed in itertools.product(*[(False, True)] * 3, range(seeds)):
        rng, live = random.Random(f"{expandable} {full} {late} {seed}"), []
        torch.cuda.memory._set_allocator_settings(f"expandable_segments:{expandable}")
        most_live = 400 if full else 20
        if late:
            play(rng, live, streams, 300, most_live)
            # Lets blocks that wait for a stream go, so that the peaks below count from a settled state.
            torch.empty(1, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.memory._record_memory_history("all", "alloc", "python", 100_000)
        play(rng, live, streams, 900, most_live)
        snapshot, statistics = torch.cuda.memory._snapshot(), torch.cuda.memory_stats()
        torch.cuda.memory._record_memory_history(None)
        events = snapshot["device_traces"][0]
        case = {
            "name": f"{expandable=} {full=} {late=} {seed=}",
            "late": late,
            "expandable": expandable,
            "refusals": sum(event["action"] == "oom" for event in events),
            "peaks": {f"peak_{key}_bytes": statistics[f"{name}.all.peak"] for key, name in PEAKS.items()},
            "snapshot": base64.b64encode(gzip.compress(pickle.dumps(snapshot), 1)).decode(),
        }
        print(json.dumps(case))
        live.clear()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(int(sys.argv[1]))
