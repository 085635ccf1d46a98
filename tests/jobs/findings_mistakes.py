"""A training script with one mistake of every kind, each behind a different sort of holder.

A `made:` comment marks the line that the finding for that holder must give.
"""

import collections
import gc

import torch
from torch import nn

MIB = 1 << 20
STEPS = 8


def block(mebibytes):
    return torch.ones(mebibytes * MIB // 4, device="cuda")


class Slotted:
    __slots__ = ("table",)


class Result:
    def __init__(self, value):
        self.value, self.itself = value, self


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.cache = {0: torch.ones(512, device="cuda"), 3: block(12)}
        self.history = []
        self.joined = torch.empty(0, 512, device="cuda")

    def step(self, batch):
        output = self.model(batch * self.cache[0])
        loss = output.square().mean()  # made: history
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.history.append(loss)
        self.joined = torch.cat([self.joined, output.detach()])  # made: joined
        return output.detach()


def make_scaler():
    lookup = block(13)
    return lambda value: value if value is not None else lookup


def watch(layer):
    seen = collections.defaultdict(list)

    def keep(_layer, _inputs, output):
        if torch.is_grad_enabled():
            seen["gelu"].append(output.detach())

    layer.register_forward_hook(keep)


def fail(mebibytes):
    scratch = block(mebibytes)
    raise ValueError(scratch.shape)


def attempt(mebibytes):
    try:
        fail(mebibytes)
    except ValueError as error:
        return error


def main():
    resumed = {"epoch": 3, "weights": [{"a": block(7), "b": block(7)}]}
    first_tokens, errors = [], []
    for _ in range(STEPS):
        batch = torch.randn(1024, 512).cuda()
        output = trainer.step(batch)
        first_tokens.append((output * 2)[0])  # made: first_tokens
        errors.append(attempt(3))
        Result(output + 1)  # made: Result
        teacher(torch.ones(4096, 64, device="cuda")).sum().item()  # made: graph
        corner.sum()
    return resumed["epoch"]


gc.disable()
trainer = Trainer()
teacher = nn.Sequential(*(layer for _ in range(24) for layer in (nn.Linear(64, 64), nn.GELU()))).cuda()
watch(trainer.model[1])

torch.save({"model": {"weight": torch.zeros(3 * MIB), "bias": torch.zeros(MIB)}}, "start.pt")
checkpoint = torch.load("start.pt", map_location="cuda", weights_only=True)  # made: checkpoint
on_cpu = torch.load("start.pt", weights_only=True)
on_cpu["model"]["weight"].cuda()
ballast = torch.empty(15 * MIB, dtype=torch.uint8, device="cuda")  # made: ballast
corner = torch.ones(2048, 2048, device="cuda")[0, :8]  # made: corner
slotted = Slotted()
slotted.table = block(11)
scale = make_scaler()
try:
    fail(17)
except ValueError as error:
    last_error = error
main()
