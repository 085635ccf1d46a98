"""Fills the card through PyTorch until it raises its own error, twice, and prints what it saw."""

import json

import torch
from limit_driver import MIB, really_used

before, rounds = really_used(), []
for _ in range(2):
    tensors = []
    try:
        while len(tensors) < 100:
            tensors.append(torch.empty(40 * MIB, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        rounds.append({"tensors_mib": 40 * len(tensors), "card_mib": really_used() - before})
    del tensors
    torch.cuda.empty_cache()
free, total = torch.cuda.mem_get_info()
totals = [total, torch.cuda.get_device_properties(0).total_memory]
print(json.dumps({"rounds": rounds, "free_mib": free / MIB, "totals": totals}))
