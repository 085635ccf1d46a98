"""The loop of `examples/train.py`, perhaps with one over the weights: `skipping_job.py STEPS LOOP`."""

from __future__ import annotations

import copy
import sys
import time
from pathlib import Path

import torch
import torchvision
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from train import Images

steps, loop = int(sys.argv[1]), sys.argv[2]
model = torchvision.models.resnet50().cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
average = copy.deepcopy(model).requires_grad_(False)
for step, (images, labels) in enumerate(DataLoader(Images(64 * steps), 64, shuffle=True)):
    if step == 100:
        began = time.process_time()
    with torch.autocast("cuda"):
        loss = torch.nn.functional.cross_entropy(model(images.cuda() / 255), labels.cuda())
    assert torch.isfinite(loss)
    scaler.scale(loss).backward()
    if loop == "norm":
        torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if loop == "average":
        for slow, weight in zip(average.parameters(), model.parameters()):
            slow.mul_(0.999).add_(weight.detach(), alpha=0.001)

# A trial can write no file, so the time goes out as its peak: 16 GiB, and 100 MiB for each millisecond.
milliseconds = (time.process_time() - began) / (steps - 100) * 1e3
size = (16 << 30) + round(milliseconds * 100 * (1 << 20)) - torch.cuda.memory_allocated()
torch.empty(size, dtype=torch.uint8, device="cuda")
