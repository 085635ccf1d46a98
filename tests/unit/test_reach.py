"""The digest of what a model could read: it changes with all of that, and with nothing else."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
from memfit._probe.calls.reach import Reach
from torch import nn

SWITCH = 1


def helper():
    return SWITCH


@dataclasses.dataclass
class Settings:
    size: int = 1
    never_read: int = 0


class Slotted:
    __slots__ = ("depth",)

    def __init__(self):
        self.depth = 1


class Net(nn.Module):
    shared = 1

    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        self.table, self.stages, self.queue = {"a": {"b": -1}}, [1], collections.deque([1])
        self.settings, self.space, self.slotted = Settings(), types.SimpleNamespace(views=1), Slotted()
        self.array, self.source, self.generator = np.ones(3), random.Random(0), np.random.default_rng(0)
        self.bound = functools.partial(max, [1])
        self.trainer = types.SimpleNamespace(step=0)
        self.register_buffer("bank", torch.zeros(2))

    @property
    def views(self):
        return self.space.views

    def forward(self, x):
        used = (
            self.table,
            self.stages,
            self.queue,
            self.settings.size,
            self.views,
            self.slotted.depth,
            self.shared,
        )
        return self.layer(x), used, self.array, self.source, self.generator, self.bound, helper()


CHANGES = {
    "nested dictionary": lambda net, _: net.table["a"].update(b=-2),
    "list": lambda net, _: net.stages.append(1),
    "deque": lambda net, _: net.queue.append(1),
    "dataclass": lambda net, _: setattr(net.settings, "size", 2),
    "behind a property": lambda net, _: setattr(net.space, "views", 2),
    "slot": lambda net, _: setattr(net.slotted, "depth", 2),
    "class": lambda _, patch: patch.setattr(Net, "shared", 2),
    "global of a helper": lambda _, patch: patch.setitem(globals(), "SWITCH", 2),
    "array": lambda net, _: net.array.fill(2),
    "own random numbers": lambda net, _: net.source.random(),
    "own NumPy generator": lambda net, _: net.generator.random(),
    "partial": lambda net, _: net.bound.args[0].append(2),
    "frozen weight": lambda net, _: net.layer[0].bias.requires_grad_(False),
    "mode of a layer": lambda net, _: net.layer[1].eval(),
    "setting of a layer": lambda net, _: setattr(net.layer[1], "p", 0.1),
    "hook": lambda net, _: net.layer.register_forward_hook(lambda *_: None),
    "new layer": lambda net, _: net.layer.append(nn.ReLU()),
    "larger buffer": lambda net, _: setattr(net, "bank", torch.zeros(3)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_call_could_read_changes_the_digest(name, monkeypatch):
    net, digest = Net(), Reach(4096).digest
    before = digest((), net)[0]
    assert digest((), net)[0] == before
    CHANGES[name](net, monkeypatch)
    assert digest((), net)[0] != before


def test_what_no_code_of_the_model_names_does_not():
    net, digest = Net(), Reach(4096).digest
    before = digest((), net)[0]
    net.trainer.step = net.settings.never_read = 1
    net.bank = torch.ones(2)
    assert digest((), net)[0] == before


def test_arguments_count_by_their_forms_and_exact_numbers():
    digest, x = Reach(4096).digest, torch.zeros(2, 3)
    others = [(x.t().contiguous().t(), 1), (x.half(), 1), (x[:1], 1), (x, 2), (x, 1.0), (x, "1"), ([x], 1)]
    assert len({digest(arguments, None)[0] for arguments in [(x, 1), *others]}) == 1 + len(others)
    number, tensors, count = digest((torch.ones(2, 3), 1), nn.Linear(1, 1))
    assert (len(tensors), count) == (3, 1) and number is not None


def test_a_cycle_is_read_once_and_an_endless_chain_is_refused():
    digest, cycle, chain = Reach(4096).digest, [], []
    cycle.append(cycle)
    for _ in range(100_000):
        chain = [chain]
    assert digest((), cycle)[0] is not None and digest((), chain)[0] is None
