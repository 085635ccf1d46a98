"""The shapes that hand-written training and inference loops take, around one small model."""

import argparse
import itertools
import time

import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("loop")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--samples", type=int, default=1_000_000)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--eval-batch-factor", type=int, default=1)
args = parser.parse_args()


class Wide(torch.nn.Module):
    """Takes 4 MiB for each sample."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1 << 20, bias=False)

    def forward(self, inputs):
        return self.layer(inputs.cuda().float().unsqueeze(-1)).sum(-1)


model = Wide().cuda()


def loader(factor=1, samples=args.samples):
    return DataLoader(range(samples), args.batch_size * factor)


def train(batches, optimizer):
    model.train()
    for index, batch in enumerate(batches, 1):
        model(batch).sum().backward()
        if index % args.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def evaluate(batches):
    model.eval()
    return torch.cat([model(batch).cpu() for batch in batches])


def draws():
    return (torch.zeros(args.batch_size) for _ in itertools.count())


def epochs(optimizer):
    while True:
        train(loader(), optimizer)
        evaluate(loader(args.eval_batch_factor))


def some_epochs(optimizer):
    model.register_forward_hook(lambda *call: call[2].repeat(1 << 16))
    for _ in range(12):
        train((torch.zeros(len(batch), 1 << 18, device="cuda")[:, 0] for batch in loader()), optimizer)
        evaluate(torch.zeros(len(batch), 1 << 18, device="cuda")[:, 0] for batch in loader())


def scores_every_sample(optimizer):
    while True:
        train(loader(), optimizer)
        assert len(evaluate(loader(samples=200))) == 200


def evaluates_every_20_steps(optimizer):
    while True:
        train(itertools.islice(draws(), 20), optimizer)
        evaluate([torch.zeros(args.batch_size * 10)])


def samples_without_end(optimizer):
    train(loader(), optimizer)
    with torch.no_grad():
        for batch in draws():
            model(batch)
            time.sleep(0.01)


def varying_lengths(optimizer):
    train((torch.zeros(args.batch_size, 1 + step % 3) for step in itertools.count()), optimizer)


@torch.no_grad()
def keeps_outputs():
    model.eval()
    return [model(batch).repeat(1 << 16) for batch in loader()]


def serves():
    for batch in draws():
        evaluate([batch])


def serves_and_keeps():
    kept = []
    for batch in draws():
        evaluate([batch])
        kept.append(torch.empty(args.batch_size << 13, dtype=torch.uint8, device="cuda"))
        time.sleep(0.01)


@torch.no_grad()
def decodes():
    """Takes longer than a trial waits for a peak that stands."""
    model.eval()
    layers = [torch.empty(0, dtype=torch.uint8, device="cuda") for _ in range(16)]
    # Like a prompt, this needs more than any later call.
    model(torch.zeros(16))
    for _ in range(300):
        model(torch.zeros(1))
        for index, cache in enumerate(layers):
            layers[index] = torch.cat([cache, cache.new_empty(1 << 16)])
        time.sleep(0.06)


if args.loop in ("keeps_outputs", "serves", "serves_and_keeps", "decodes"):
    globals()[args.loop]()
else:
    globals()[args.loop](torch.optim.Adam(model.parameters()))
