"""A job whose memory rises late, in ways drawn from a seed: `schedules.py SEED BATCH`."""

import collections
import copy
import random
import sys
import time

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

seed, batch_size = map(int, sys.argv[1:])
draw = random.Random(seed)
EVENTS = ["unfreeze", "longer", "evaluate", "penalty", "average", "leak", "hook", "gather", "rare", "final"]
EVENTS += ["setting", "value", "collator", "chance", "queue", "score", "patience", "clock"]
events = set(draw.sample(EVENTS, draw.randint(2, 4)))
has_loader = draw.random() < 0.5 or bool(events & {"rare", "collator"})
scales, clips, evaluates_first = (draw.random() < 0.3 for _ in range(3))
accumulation, clears_first = draw.choice([1, 1, 3]), draw.random() < 0.5
steps, width = draw.randint(150, 300), draw.choice([1024, 1536, 2048])
at = {event: draw.randint(30, steps - 10) for event in EVENTS}
period, factor = draw.choice([40, 70, 100]), draw.choice([2, 3, 5])
print(sorted(events), has_loader, scales, clips, evaluates_first, accumulation, clears_first, at)

backbone = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
settings, extra_views = {"views": 1, "padding": 0}, torch.zeros((), device="cuda")


class Model(nn.Sequential):
    def forward(self, inputs):
        views = settings["views"] + (int(extra_views) if "value" in events else 0)
        views += "chance" in events and random.random() < 0.02
        return super().forward(inputs.repeat(views, 1, 1))[: len(inputs)]


model = Model(backbone.requires_grad_("unfreeze" not in events), nn.Linear(width, 16)).cuda()
optimizer = draw.choice([torch.optim.AdamW, torch.optim.SGD])(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(enabled=scales)
kept = []
if "hook" in events:
    model[1].register_forward_hook(lambda layer, *_: kept.append(layer.weight.detach().repeat(4, 1)))
if "queue" in events:
    queue = collections.deque(maxlen=period)
    backbone.register_forward_hook(lambda *call: queue.append(call[2][:, :2].detach().clone()))

lengths = [draw.randint(30, 64) if "rare" in events else 64 for _ in range(6000)]
if "rare" in events:
    lengths[draw.randrange(2000)] = 64 * factor


def collate(chosen):
    return pad_sequence([torch.zeros(length + settings["padding"], 8) for length in chosen], batch_first=True)


def batches():
    while True:
        if has_loader:
            yield from DataLoader(lengths, batch_size, collate_fn=collate, drop_last=True)
        else:
            yield torch.empty(batch_size, 64, 8)


@torch.no_grad()
def evaluate(size, count):
    model.eval()
    gathered = torch.empty(0, 64, 512, device="cuda")
    for _ in range(count):
        outputs = model(torch.empty(size, 64, 8, device="cuda"))
        if "gather" in events:
            gathered = torch.cat([gathered, outputs.repeat(1, 1, 32)])
    model.train()


if evaluates_first:
    evaluate(batch_size, 20)
source, longer, best, waited, began = batches(), 1, float("inf"), 0, time.time()
for step in range(1, steps + 1):
    if "unfreeze" in events and step == at["unfreeze"]:
        backbone.requires_grad_(True)
    if "average" in events and step == at["average"]:
        kept += [copy.deepcopy(model) for _ in range(6)]
    settings["views"] = 1 + ("setting" in events and step >= at["setting"])
    settings["padding"] = 40 * ("collator" in events and step >= at["collator"])
    if step == at["value"]:
        extra_views.fill_(1)
    if clears_first:
        optimizer.zero_grad()
    for _ in range(accumulation):
        inputs = next(source).cuda()
        if longer > 1 or ("longer" in events and step >= at["longer"]):
            inputs = inputs.repeat(1, 2, 1)
        is_penalised = "penalty" in events and step % period == 0
        inputs.requires_grad_("penalty" in events)
        with torch.autocast("cuda", enabled=scales):
            loss = model(inputs).float().square().mean()
        if is_penalised:
            (gradient,) = torch.autograd.grad(loss, inputs, create_graph=True)
            loss = loss + gradient.square().mean()
        scaler.scale(loss).backward()
    if clips:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if "leak" in events:
        kept.append(model[1].weight.grad.repeat(8, 1))
    scaler.step(optimizer)
    scaler.update()
    if not clears_first:
        optimizer.zero_grad()
    if events & {"evaluate", "gather"} and step % period == 0:
        evaluate(batch_size * (1 if "gather" in events else factor), 12)
    if "score" in events and step % period == 0 and loss.item() < 0.001:
        longer = 2
    if "clock" in events and time.time() - began > 3600:
        evaluate(batch_size * factor, 1)
    if "patience" in events and step % 10 == 0:
        best, waited = (loss.item(), 0) if loss.item() < best else (best, waited + 1)
        if waited > 2:
            break
if "final" in events:
    evaluate(batch_size * factor, 3)
