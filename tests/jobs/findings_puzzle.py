"""Resumes from a checkpoint in one of five ways, then trains."""

import sys

import torch
from torch import nn

way, batch_size = sys.argv[1], int(sys.argv[2])


def resume():
    checkpoint = torch.load("start.pt", map_location="cuda", weights_only=True)
    model.load_state_dict(checkpoint["model"])
    if way == "function-with-del":
        del checkpoint


model = nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 2048))
if way != "cpu-model":
    model.cuda()
torch.save({"model": model.state_dict()}, "start.pt")
if way.startswith("function"):
    resume()
else:
    checkpoint = torch.load("start.pt", map_location="cuda" if way == "global" else "cpu", weights_only=True)
    model.load_state_dict(checkpoint["model"])
model.cuda()

for _ in range(6):
    model(torch.ones(batch_size, 256, 2048, device="cuda")).sum().backward()
    model.zero_grad()
