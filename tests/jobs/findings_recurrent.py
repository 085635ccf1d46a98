"""A recurrent model whose state is never detached, on any device. It also keeps a spare table."""

import sys

import torch
from torch import nn

device = sys.argv[1]
torch.manual_seed(0)
cell = nn.RNNCell(64, 64).to(device)
spare = torch.ones(1 << 20, device=device)
hidden = torch.zeros(1024, 64, device=device)
for _ in range(8):
    hidden = cell(torch.randn(1024, 64, device=device), hidden)
    loss = hidden.square().mean()
    loss.backward(retain_graph=True)
