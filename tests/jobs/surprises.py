"""Ordinary jobs that need more late in their run: `surprises.py JOB BATCH [learnt]`.

With `learnt`, a job takes the path of a run that learns whatever its losses are. `--steps all` then gives the
truth.
"""

import collections
import copy
import dataclasses
import datetime
import functools
import random
import sys
import time
import types

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

batch, is_learnt = int(sys.argv[2]), "learnt" in sys.argv
JOBS = {}


def job(function):
    JOBS[function.__name__] = function


class Net(nn.Module):
    """A token takes 96 KiB in training. `repeats` says how often each is used."""

    def __init__(self, repeats=lambda net, *rest: 1):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 8192), nn.ReLU()), nn.Linear(8192, 4)
        self.repeats = repeats
        self.cuda()

    def forward(self, inputs, *rest):
        return self.head(self.body(inputs.repeat(1, self.repeats(self, *rest), 1))).mean(1)


def tokens(length=32, size=batch):
    return torch.randn(size, length, 8, device="cuda")


def trainer(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def step(*inputs):
        loss = net(*(inputs or [tokens()])).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


@job
def list_of_stages():
    stages = [1]
    step = trainer(Net(lambda _: stages[-1]))
    for number in range(700):
        if number == 600:
            stages.append(3)
        step()


@job
def nested_settings():
    @dataclasses.dataclass
    class Views:
        count: int = 1

    net = Net(lambda net: net.settings.augment.views.count)
    net.settings = types.SimpleNamespace(augment=types.SimpleNamespace(views=Views()))
    step = trainer(net)
    for number in range(700):
        net.settings.augment.views.count = 3 if 600 <= number < 603 else 1
        step()


@job
def class_attribute():
    class Switches:
        views = 1

    step = trainer(Net(lambda _: Switches.views))
    for number in range(700):
        Switches.views = 1 + 2 * (number > 640)
        step()


VIEWS = 1


def views_now():
    return VIEWS


@job
def global_behind_a_helper():
    global VIEWS
    step = trainer(Net(lambda _: views_now()))
    for number in range(700):
        VIEWS = 1 + 2 * (number > 640)
        step()


@job
def filled_buffer():
    net = Net(lambda net: int(net.scale * 4))
    net.register_buffer("scale", torch.tensor(0.3, device="cuda"))
    step = trainer(net)
    for number in range(700):
        if number == 620:
            net.scale.fill_(0.8)
        step()


@job
def periodic_work_in_forward():
    def repeats(net):
        net.calls += 1
        return 3 if net.calls % 333 == 0 else 1

    net = Net(repeats)
    net.calls = 0
    step = trainer(net)
    for _ in range(700):
        step()


@job
def numpy_chance():
    np.random.seed(3)
    step = trainer(Net(lambda _: 3 if np.random.rand() < 0.002 else 1))
    for _ in range(1500):
        step()


@job
def torch_chance():
    torch.manual_seed(3)
    step = trainer(Net(lambda _: 3 if torch.rand(()) < 0.003 else 1))
    for _ in range(1500):
        step()


@job
def lengths_as_a_list():
    step = trainer(Net(lambda _, depths: max(depths.tolist())))
    for number in range(700):
        step(tokens(), torch.tensor([1, 3 if number == 610 else 1]))


@job
def shrinking_patches():
    """A smaller argument needs more."""
    step = trainer(Net(lambda _, patch: 96 // patch))
    for number in range(700):
        step(tokens(), 96 if number < 600 else 32)


@job
def resizes_small_inputs():
    step = trainer(Net(lambda _, image: 3 if image.shape[1] < 20 else 1))
    for number in range(1500):
        step(tokens(), torch.empty(1, 10 if number == 1400 else 40 + number % 7, device="cuda"))


@job
def statistics_before_backward():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(700):
        outputs = net(tokens())
        if number == 650:
            with torch.no_grad():
                print((outputs[:, :1] * torch.ones(1 << 20, device="cuda")).sum())
        outputs.mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@job
def collator_by_partial():
    options = {"length": 32}

    def collate(rows, options):
        return torch.zeros(len(rows), options["length"], 8)

    loader = DataLoader(range(40_000), batch, collate_fn=functools.partial(collate, options=options))
    step = trainer(Net())
    for _ in range(4):
        for number, inputs in enumerate(loader):
            options["length"] = 96 if _ == 3 and 20 < number < 30 else 32
            step(inputs.cuda())


@job
def trimmed_by_the_loop():
    lengths = torch.full((150_000,), 32)
    lengths[140_000] = 96
    step = trainer(Net())
    for inputs, length in DataLoader(
        TensorDataset(torch.zeros(1, 96, 8).expand(150_000, -1, -1), lengths), batch
    ):
        step(inputs[:, : length.max()].cuda())


@job
def patience_on_accuracy():
    net = Net()
    step, labels = trainer(net), torch.randint(4, (256,), device="cuda")
    top, since = 0.0, 0
    for epoch in range(20):
        for _ in range(10):
            step(tokens(96 if epoch > 14 else 32))
        with torch.no_grad():
            hits = sum((net(tokens(4, 64)).argmax(1) == part).sum().item() for part in labels.split(64))
        top, since = (hits / 256, 0) if hits / 256 > top or is_learnt else (top, since + 1)
        if since == 4:
            break


@job
def keeps_each_best():
    net = Net()
    net.table = nn.Parameter(torch.empty(6 << 20, device="cuda"), requires_grad=False)
    step, lowest, kept = trainer(net), 1e9, collections.deque(maxlen=12)
    for _ in range(20):
        mean = sum(step().item() for _ in range(10)) / 10
        if mean < lowest or is_learnt:
            lowest = mean
            kept.append(copy.deepcopy(net))


@job
def level_up_on_a_tensor():
    step, length = trainer(Net()), 32
    for number in range(400):
        loss = step(tokens(length))
        if number % 100 == 99 and (loss < 0.01 or is_learnt):
            length = min(length + 32, 96)


@job
def samples_every_hour():
    net = Net()
    step, due = trainer(net), time.monotonic() + 3600
    for number in range(700):
        step()
        if time.monotonic() >= due or (is_learnt and number == 500):
            due += 3600
            with torch.no_grad():
                net(tokens(160))


@job
def ring_of_features():
    net, ring = Net(), []

    def keep(_layer, _inputs, outputs):
        ring.append(outputs[:, 0].detach().clone())
        del ring[:-150]

    net.body.register_forward_hook(keep)
    step = trainer(net)
    for _ in range(3000):
        step()


@job
def random_crops_that_grow():
    class Crops(Dataset):
        longest = 32

        def __len__(self):
            return 30_000

        def __getitem__(self, index):
            return torch.zeros(random.randint(8, self.longest) if index else 8, 8)

    crops, step = Crops(), trainer(Net())
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    for epoch in range(8):
        crops.longest = 96 if epoch == 7 else 32
        for inputs in DataLoader(crops, batch, shuffle=True, collate_fn=pad):
            step(inputs.cuda())


def with_table(net, mebibytes):
    net.table = nn.Parameter(torch.zeros(mebibytes << 18, device="cuda"))
    net.head.register_forward_hook(lambda *call: call[2] + net.table[:4])
    return net


@job
def setting_by_computed_name():
    options = types.SimpleNamespace(views_train=1)
    step = trainer(Net(lambda net: getattr(options, "views_" + ("train" if net.training else "eval"))))
    for number in range(500):
        options.views_train = 3 if number > 450 else 1
        step()


@job
def forward_called_directly():
    net = Net(lambda net: net.views)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(500):
        net.views = 3 if number == 450 else 1
        net.forward(tokens()).mean().backward()
        optimizer.step()


@job
def histogram_of_gradients():
    net = with_table(Net(), 100)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(500):
        inputs = tokens()
        net(inputs).mean().backward()
        if number == 450:
            flat = torch.cat([weight.grad.flatten() for weight in net.parameters()])
            print((inputs[:, :1, :1] * flat[: 1 << 20]).sum())
            del flat
        optimizer.step()
        optimizer.zero_grad()


@job
def second_loss_on_a_kept_graph():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(500):
        outputs = net(tokens())
        outputs.mean().backward(retain_graph=number > 450)
        if number > 450:
            (outputs - net(tokens(64))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@job
def growing_window():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(300):
        sum(net(tokens(16)).mean() for _ in range(2 + number // 40)).backward()
        optimizer.step()
        optimizer.zero_grad()


@job
def stored_features_used_late():
    net = Net()
    net.body.register_forward_hook(lambda *call: setattr(net, "features", call[2]))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(500):
        loss = net(tokens()).mean()
        if number > 450:
            loss = loss + net.features.exp().sin().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@job
def mean_loss_in_numpy():
    step, length = trainer(Net()), 32
    for _ in range(12):
        if np.mean([step(tokens(length)).item() for _ in range(20)]) < 0.05 or is_learnt:
            length = min(length + 16, 96)


@job
def checks_the_date():
    net = Net()
    step, last = trainer(net), datetime.datetime.now()
    for number in range(500):
        step()
        if datetime.datetime.now() - last > datetime.timedelta(minutes=30) or (is_learnt and number == 400):
            last = datetime.datetime.now()
            with torch.no_grad():
                net(tokens(160))


@job
def stopper_object():
    class Stopper:
        best, count, is_done = None, 0, False

        def __call__(self, loss):
            if self.best is None or not -loss < self.best + 1e-5 or is_learnt:
                self.best, self.count = -loss, 0
            else:
                self.count += 1
                self.is_done = self.count >= 3

    step, stopper = trainer(Net()), Stopper()
    for epoch in range(30):
        stopper(np.average([step(tokens(96 if epoch > 25 else 32)).item() for _ in range(8)]))
        if stopper.is_done:
            break


@job
def percent_right():
    net = Net()
    step, length, labels = trainer(net), 32, torch.randint(4, (200,), device="cuda")
    for _ in range(10):
        for _ in range(10):
            step(tokens(length))
        with torch.no_grad():
            correct = net(tokens(2, 200)).argmax(1).eq(labels).sum().item()
        if 100.0 * correct / 200 > 90 or is_learnt:
            length = min(length + 16, 96)


@job
def rows_chosen_by_label():
    class Chooser(Net):
        def forward(self, inputs, labels):
            return super().forward(torch.cat([inputs, inputs[labels == 1].repeat(2, 1, 1)]))

    labels = torch.zeros(60_000, dtype=torch.long)
    labels[50_000:51_000] = 1
    step = trainer(Chooser())
    for inputs, part in DataLoader(
        TensorDataset(torch.zeros(1, 32, 8).expand(60_000, -1, -1), labels), batch
    ):
        step(inputs.cuda(), part.cuda())


@job
def lengths_on_the_card():
    lengths = torch.ones(700, 4, dtype=torch.long, device="cuda")
    lengths[650, 2] = 3
    step = trainer(Net(lambda _, row: row.max().item()))
    for row in lengths:
        step(tokens(), row)


@job
def chance_on_the_card():
    step = trainer(Net(lambda _: 3 if torch.rand(1, device="cuda").item() < 0.01 else 1))
    for _ in range(500):
        step()


@job
def swaps_a_layer():
    net = Net()
    step = trainer(net)
    for number in range(500):
        if number == 450:
            net.body[1] = nn.Sequential(nn.GELU(), nn.SiLU(), nn.Tanh())
        step()


@job
def stops_checkpointing():
    class Deep(Net):
        saves_memory = True

        def forward(self, inputs):
            run = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
            return sum(
                run(Net.forward, self, inputs) if self.saves_memory else Net.forward(self, inputs)
                for _ in range(6)
            )

    net = Deep()
    step = trainer(net)
    for number in range(300):
        net.saves_memory = number < 280
        step()


@job
def ends_in_full_precision():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(500):
        with torch.autocast("cuda", torch.bfloat16, enabled=number < 480):
            net(tokens()).float().mean().backward()
        optimizer.step()


@job
def changes_its_optimizer():
    net = with_table(Net(), 120)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for number in range(500):
        if number == 450:
            optimizer.param_groups[0]["momentum"] = 0.9
        net(tokens()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@job
def nested_transform():
    class Resize:
        length = 32

        def __call__(self, row):
            return row.new_zeros(self.length, 8)

    class Rows(Dataset):
        transforms = (torch.abs, Resize())

        def __len__(self):
            return 20_000

        def __getitem__(self, index):
            return functools.reduce(lambda row, change: change(row), self.transforms, torch.ones(1))

    step, rows = trainer(Net()), Rows()
    loader = DataLoader(torch.utils.data.Subset(rows, range(19_000)), batch, shuffle=True)
    for epoch in range(6):
        rows.transforms[1].length = 96 if epoch == 5 else 32
        for inputs in loader:
            step(inputs.cuda())


@job
def averages_weights_late():
    net = with_table(Net(), 150)
    step, average = trainer(net), None
    for number in range(500):
        step()
        if number >= 400 and number % 20 == 0:
            average = average or torch.optim.swa_utils.AveragedModel(net)
            average.update_parameters(net)


@job
def tasks_by_name():
    tasks = {"classify": 1, "retrieve": 1, "caption": 3}
    step = trainer(Net(lambda _, task: tasks[task]))
    for number in range(700):
        step(tokens(), "caption" if number == 666 else ("classify", "retrieve")[number % 2])


@job
def loop_reads_the_models_count():
    net = Net(lambda net: (net.updates.add_(1), 1)[1])
    net.register_buffer("updates", torch.zeros((), dtype=torch.long, device="cuda"))
    step = trainer(net)
    for _ in range(500):
        step(tokens(96 if net.updates > 450 else 32))


@job
def trimmed_by_a_list():
    lengths = torch.full((40_000,), 32)
    lengths[35_000] = 96
    step, inputs = trainer(Net()), torch.zeros(1, 96, 8).expand(40_000, -1, -1)
    for padded, length in DataLoader(TensorDataset(inputs, lengths), batch):
        step(padded[:, : max(length.tolist())].cuda())


def on_a_plateau(has_levelled_off, with_early_stop=False):
    """Each epoch's losses go to `has_levelled_off`, and once it says so the inputs are longer."""
    step, length, stale = trainer(Net()), 32, 0
    for epoch in range(14):
        losses = [step(tokens(length)).detach() for _ in range(20)]
        if has_levelled_off(losses) or (is_learnt and epoch == 8):
            length, stale = 96, stale + 1
        if with_early_stop and stale > 2:
            break


@job
def scheduler_meets_a_plateau():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=3)
    on_a_plateau(lambda losses: scheduler.step(losses[-1]) or optimizer.param_groups[0]["lr"] < 0.005)


class Patience:
    def __init__(self, score):
        self.score, self.best, self.waited = score, None, 0

    def __call__(self, losses):
        score = self.score(losses)
        if self.best is None or score < self.best:
            self.best, self.waited = score, 0
        else:
            self.waited += 1
        return self.waited > 3


@job
def own_patience_with_an_early_stop():
    on_a_plateau(Patience(lambda losses: sum(loss.item() for loss in losses)), with_early_stop=True)


@job
def patience_on_tensors():
    on_a_plateau(Patience(lambda losses: losses[-1]))


@job
def patience_on_a_numpy_mean():
    on_a_plateau(Patience(lambda losses: np.mean([loss.item() for loss in losses])))


if __name__ == "__main__":
    JOBS[sys.argv[1]]()
