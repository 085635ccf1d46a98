"""Uses what PyTorch writes and connects with: checkpoints, loader workers and a gloo rendezvous."""

import socket

import torch
import torch.distributed
from safetensors.torch import load_file, save_file

store = torch.distributed.TCPStore(socket.gethostname(), 0, 1, is_master=True)
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
loader = torch.utils.data.DataLoader(torch.arange(8.0), 2, num_workers=2, multiprocessing_context="fork")
weights = {"w": torch.cat(list(loader))}
torch.distributed.all_reduce(weights["w"])
torch.distributed.destroy_process_group()

torch.save(weights, "model.pt")
save_file(weights, "model.safetensors")
for loaded in (torch.load("model.pt"), load_file("model.safetensors")):
    assert loaded["w"].tolist() == list(range(8))
print("saved and loaded")
