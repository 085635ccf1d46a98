"""Jobs whose memory rises late, or that skipping could get wrong: `late.py JOB BATCH`."""

import collections
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

batch = int(sys.argv[2])
# A token takes 32 KiB in each activation.
backbone = nn.Sequential(nn.Linear(8, 8192), nn.ReLU())
model = nn.Sequential(backbone, nn.Linear(8192, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def tokens(length=32, size=batch):
    return torch.empty(size, length, 8, device="cuda")


def step(inputs):
    model(inputs.cuda()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def pad(lengths):
    return pad_sequence([torch.zeros(length, 8) for length in lengths], batch_first=True)


def lengths(count=5000, rare=3000):
    draw = random.Random(0)
    return [128 if index == rare else draw.randint(8, 32) for index in range(count)]


def unfreezes():
    backbone.requires_grad_(False)
    for epoch in range(5):
        backbone.requires_grad_(epoch >= 3)
        for inputs in DataLoader(torch.zeros(1, 32, 8).expand(4000, -1, -1), batch):
            step(inputs)


def shuffles():
    for inputs in DataLoader(lengths(), batch, shuffle=True, drop_last=True, collate_fn=pad, num_workers=2):
        step(inputs)


def never_comes_to_the_long_one():
    for _, inputs in zip(range(8), DataLoader(lengths(50_000, 49_000), batch, collate_fn=pad)):
        step(inputs)


def is_unlucky_in_short_trials():
    """Stands for a race, such as a thread that still holds a batch while it plots."""
    loader, held = DataLoader(lengths(20_000, rare=-1), batch, drop_last=True, collate_fn=pad), []
    for _ in range(3):
        if sum(step(inputs) is None for inputs in loader) < len(loader) and not held:
            held.append(torch.empty(100 << 20, dtype=torch.uint8, device="cuda"))


def streams():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(lengths())

    for inputs in DataLoader(Stream(), batch, collate_fn=pad):
        step(inputs)


def reads_arrow():
    import datasets

    rows = datasets.Dataset.from_dict({"ids": [[1] * length for length in lengths()]}).shuffle(seed=0)
    for inputs in DataLoader(rows, batch, True, collate_fn=lambda rows: pad(len(row["ids"]) for row in rows)):
        step(inputs)


def resizes_its_data():
    class Images(Dataset):
        side = 32

        def __len__(self):
            return 200_000

        def __getitem__(self, index):
            return torch.zeros(self.side, 8)

    images = Images()
    for epoch in range(4):
        images.side = 128 if epoch == 3 else 32
        for _, inputs in zip(range(300), DataLoader(images, batch)):
            step(inputs)


def counts_samples():
    for number in range(8000):
        step(tokens(128 if number * batch > 100_000 else 32))


class Curriculum(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model

    def forward(self, inputs, progress=None):
        if progress is None:
            self.calls += 1
        is_late = self.calls > 1500 if progress is None else progress > 0.9
        return self.inner(inputs.repeat(1, 4 if is_late else 1, 1))[:, :32]


def counts_in_the_model(in_buffer=False):
    wrapper = Curriculum()
    if in_buffer:
        wrapper.register_buffer("calls", torch.tensor(1200, device="cuda"))
    else:
        wrapper.calls = 0
    for _ in range(400 if in_buffer else 2000):
        wrapper(tokens()).mean().backward()


def counts_in_a_buffer():
    counts_in_the_model(in_buffer=True)


def tells_the_model_its_progress():
    wrapper = Curriculum()
    for number in range(400):
        wrapper(tokens(), number / 400).mean().backward()


def evaluates_at_the_end():
    for _ in range(8000):
        step(tokens())
    model.eval()
    for _ in range(50):
        time.sleep(10)
        loss = model(tokens(128)).mean()
        del loss


def leaks(steps=3000, each=1 << 19):
    history = []
    for _ in range(steps):
        step(tokens())
        history.append(torch.empty(each, dtype=torch.uint8, device="cuda"))


def leaks_for_millions_of_steps():
    leaks(4_000_000, 512)


def leaks_in_a_hook():
    kept = []
    backbone.register_forward_hook(lambda *_: kept.append(torch.empty(1 << 16, device="cuda")))
    for _ in range(2000):
        step(tokens())


def gathers():
    step(tokens())
    model.eval()
    gathered = torch.empty(0, device="cuda")
    with torch.no_grad():
        for inputs in DataLoader(torch.zeros(800, 32, 8), 8):
            gathered = torch.cat([gathered, model(inputs.cuda()).expand(-1, -1, 8192).flatten()])


def runs_for_millions_of_steps():
    for _ in range(5_000_000):
        step(tokens())


def stops_early():
    best, bad_epochs = float("inf"), 0
    for _epoch in range(50):
        for inputs in DataLoader(torch.zeros(64, 32, 8), batch):
            step(inputs)
        loss = float(model(tokens()).detach().cpu().numpy().mean())
        best, bad_epochs = (loss, 0) if loss < best else (best, bad_epochs + 1)
        if bad_epochs > 5:
            break


def needs_its_hooks():
    features = {}
    backbone.register_forward_hook(lambda *call: features.update(last=call[2]))
    for _ in range(100):
        (model(tokens()).mean() + features["last"].square().mean()).backward()


def rolls_back():
    for _ in range(50):
        loss = model(tokens()).mean()
        loss.backward()
        if loss.item() > 1e4:
            model.load_state_dict(torch.load("never-saved.pt"))


def fills_a_queue():
    queue = collections.deque(maxlen=20_000)
    for _ in range(5_000_000):
        step(tokens())
        queue.append(torch.empty(1 << 14, dtype=torch.uint8, device="cuda"))


def reads_a_file():
    backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].repeat(1, os.path.getsize("views"), 1))
    for number in range(100):
        Path("views").write_text("x" if number < 50 else "xx")
        step(tokens())


def prints_and_unfreezes():
    for epoch in (1, 2):
        print(f"epoch {epoch} begins")
        backbone.requires_grad_(epoch == 2)
        for _ in range(100):
            step(tokens())


def pads_to_the_busiest_expert():
    def pad_experts(_layer, _inputs, hidden):
        load = nn.functional.one_hot(hidden[..., :4].argmax(-1).flatten(), 4).sum(0).max()
        return hidden + hidden.new_zeros(4, int(load), 8192).sum()

    backbone.register_forward_hook(pad_experts)
    for _ in range(20):
        step(tokens())


def evaluates_in_a_thread():
    for number in range(50):
        step(tokens())
        if number == 40:
            ThreadPoolExecutor().submit(lambda: model(tokens())).result()


def lengthens(wrapped):
    """Under a scaler, with accumulation and clipping."""
    optimizer, scaler = torch.optim.AdamW(wrapped.parameters()), torch.amp.GradScaler()
    for number in range(1, 201):
        with torch.autocast("cuda"):
            loss = wrapped(tokens(128 if number > 150 else 32)).mean()
        scaler.scale(loss).backward()
        if number % 2 == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(wrapped.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def replicated():
    torch.distributed.init_process_group("nccl")
    lengthens(nn.parallel.DistributedDataParallel(model))


def sharded():
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl")
    fully_shard(backbone)
    lengthens(fully_shard(model))


def sharded_flat():
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.distributed.init_process_group("nccl")
    lengthens(FullyShardedDataParallel(model))


def compiled():
    lengthens(torch.compile(model))


def hangs_above_100():
    for _ in range(50):
        step(tokens())
    while batch > 100:
        pass  # It hangs here.


globals()[sys.argv[1]]()
