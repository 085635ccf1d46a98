"""Trains with loader workers, keeping much that is no leak. With `leak`, it leaks in two ways too."""

import collections
import ctypes
import sys
import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

leaks = "leak" in sys.argv
data = torch.randn(24 * 64, 256)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1024))
optimizer = torch.optim.Adam(model.parameters())
history, recent, losses = [], collections.deque(maxlen=5), []


def hold_for_ever(_tensor):
    threading.Event().wait()


threading.Thread(target=hold_for_ever, args=(torch.ones(1 << 18),), daemon=True).start()
for batch in torch.utils.data.DataLoader(data, 64, num_workers=2, multiprocessing_context="fork"):
    output = model(batch)
    loss = output.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recent.append(output.detach().clone())
    losses.append(loss.detach())
    if leaks:
        history.append(output.detach())
# PyTorch holds this graph's tensors from C++, and does not free them all as Python shuts down.
pending = checkpoint(model, torch.randn(256, 256), use_reentrant=False) @ torch.randn(1024, 64)
if leaks:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.ones(3 << 18)))
