"""Uses PyTorch's CUDA memory interface under `--allocator memfit`, on a 1 GiB null card."""

import torch
from torch import nn

MIB = 1 << 20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def error_of(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} did not raise {kind}")


assert torch.cuda.get_allocator_backend() == "pluggable"
first = block(100)
assert torch.cuda.memory_allocated() == 100 * MIB == torch.cuda.memory_reserved()
assert torch.empty(0, device="cuda").numel() == 0
assert torch.arange(5.0).cuda().cpu().tolist() == [0, 1, 2, 3, 4]
assert "Allocated memory" in torch.cuda.memory_summary()
if hasattr(getattr(torch, "accelerator", None), "memory_allocated"):
    assert torch.accelerator.memory_allocated() == 100 * MIB

message = error_of(torch.OutOfMemoryError, block, 1000)
assert message.startswith("CUDA out of memory. Tried to allocate 1000.00 MiB."), message
assert torch.cuda.memory_stats()["num_ooms"] == 1

# Every other block is freed, and the holes together serve a request that none of them could.
blocks = [block(100) for _ in range(8)]
del blocks[::2]
large = block(480)
del blocks, large, first
assert torch.cuda.max_memory_allocated() == 980 * MIB
torch.cuda.reset_peak_memory_stats()
assert torch.cuda.max_memory_allocated() == 0
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() == 0 and torch.cuda.mem_get_info()[0] == 1024 * MIB

torch.cuda.set_per_process_memory_fraction(0.25)
assert "limit 256.00 MiB" in error_of(torch.OutOfMemoryError, block, 300)
torch.cuda.set_per_process_memory_fraction(1.0)

side = torch.cuda.Stream()
with torch.cuda.stream(side):
    shared = block(600)
shared.record_stream(torch.cuda.current_stream())
del shared
block(600)

torch.backends.cudnn.benchmark = True
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 30 * 30, 10)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    model(torch.randn(4, 3, 32, 32, device="cuda")).sum().backward()
    optimizer.step()

with torch.cuda.stream(side):
    assert "CUDA graphs" in error_of(RuntimeError, torch.cuda.CUDAGraph().capture_begin)
survivor = block(1)
survivor.record_stream(side)
print("all held")
