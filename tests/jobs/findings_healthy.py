"""A job that does many things which look like mistakes, and are not. It prints its own peak."""

import collections
import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 512


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.body = nn.Sequential(
            nn.Linear(WIDTH, 2048), nn.BatchNorm1d(2048), nn.GELU(), nn.Linear(2048, WIDTH)
        )
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.never_called = nn.Linear(2048, 2048)
        self.register_buffer("never_read", torch.zeros(2048, 2048))

    def forward(self, batch):
        return checkpoint(self.body, self.frozen(batch), use_reentrant=False)


def resume(model):
    torch.save(model.state_dict(), "start.pt")
    loaded = torch.load("start.pt", weights_only=True)
    model.load_state_dict(loaded)


def loss_of(batch):
    with torch.no_grad():
        target = average(batch)
    hidden, states = model(batch), []
    for _ in range(5):
        hidden = model.cell(batch, hidden)
        states.append(hidden)
    return (torch.stack(states) - target).square().mean()


@torch.no_grad()
def evaluate():
    model.eval()
    losses = [(model(part) - part).square().mean() for part in validation.chunk(6)]
    model.train()
    return torch.stack(losses).mean().item()


@torch.no_grad()
def generate(tokens):
    token, keys = torch.ones(2048, WIDTH, device="cuda"), torch.empty(2048, 0, WIDTH, device="cuda")
    for _ in range(tokens):
        keys = torch.cat([keys, model.frozen(token)[:, None]], 1)
        token = ((keys @ token[..., None]).softmax(1) * keys).sum(1)


model = Model().cuda()
resume(model)
average = copy.deepcopy(model).requires_grad_(False)
head = model.never_called
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
batches = [torch.randn(2048, WIDTH).cuda() for _ in range(18)]
validation = torch.randn(6 * 1024, WIDTH, device="cuda")
recent, window, scalars = collections.deque(maxlen=4), [], []

for place, batch in enumerate(batches):
    with torch.autocast("cuda"):
        loss = loss_of(batch)
    loss.backward()
    scalars.append(loss.detach())
    recent.append(batch * 2)
    window = [*window[-3:], batch * 3]
    if place % 2:
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.01)
    if place == 5:
        best = copy.deepcopy(model.state_dict())
    if place % 8 == 7:
        evaluate()

generate(8)
torch.save(best, "best.pt")
statistics = torch.cuda.memory_stats()
print("peaks", *(statistics[f"{name}_bytes.all.peak"] for name in ("requested", "allocated", "reserved")))
