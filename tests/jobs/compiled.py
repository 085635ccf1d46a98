"""Trains a small transformer block under torch.compile, and says what the compiler did."""

import argparse
import json

import torch
from torch._dynamo.utils import counters

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--mode", default="default")
args = parser.parse_args()

model = torch.nn.Sequential(
    torch.nn.LayerNorm(512), torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)
).cuda()
optimizer = torch.optim.AdamW(model.parameters())
compiled = model if args.mode == "eager" else torch.compile(model, mode=args.mode, fullgraph=True)
for _ in range(5):
    loss = compiled(torch.randn(args.batch_size, 256, 512, device="cuda")).square().mean()
    assert torch.isfinite(loss)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
graphs = {"graphs": counters["stats"]["unique_graphs"], "skips": counters["inductor"]["cudagraph_skips"]}
pools = {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}
print(json.dumps({**graphs, "private_pools": len(pools - {(0, 0)})}))
