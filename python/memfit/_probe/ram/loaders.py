"""The RAM of the loaders that have workers running: the workers' own, and their batches on the way."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from .. import allocator, events
from ..advice.offers import line_here
from ..core import channel
from ..core.stepping_aside import stepping_aside
from ..trial.passes import length
from . import workers

PURPOSE = "measures the host's RAM"
# The job holds one batch while it takes the next.
_HELD_BY_THE_JOB = 2
# A trial that reads in the workers' place has the samples, their batch and the one before.
_BATCHES_OF_A_STAND_IN = 3


class Use(NamedTuple):
    worker_bytes: int = 0
    shared_bytes: int = 0
    pinned_bytes: int = 0
    # Of the main process's, which a real run would not hold.
    stand_in_bytes: int = 0
    # Workers that start as new interpreters, and so hold all that the main process does but its tensors.
    spawned: int = 0
    # The data set's tensors, which such workers share through /dev/shm. That takes no more RAM.
    moved_bytes: int = 0


class _Pass:
    def __init__(self, loader: DataLoader[Any], worker: workers.Worker, batches: object) -> None:
        self.dataset, self._worker = id(loader.dataset), worker
        self.samples = loader.batch_size or 1
        self._workers, self._ahead = loader.num_workers, loader.num_workers * (loader.prefetch_factor or 2)
        self._forks = workers.are_forked(loader)
        self._is_real = hasattr(batches, "_workers")
        self._pins = loader.pin_memory and not channel.setting("host_pool")

    def use(self) -> Use:
        fields = [int(field * self.samples) for field in self._worker.field_bytes]
        batch, on_the_way = sum(fields), self._ahead + _HELD_BY_THE_JOB
        # The null GPU counts what a real loader pins.
        pinned = sum(_pinned_block(field) for field in fields if field) * on_the_way
        return Use(
            self._workers * (self._worker.own_bytes + batch + self._worker.copied_bytes * self._forks),
            batch * (self._workers + 1 if self._pins else on_the_way),
            pinned if self._pins and not self._is_real else 0,
            0 if self._is_real else batch * _BATCHES_OF_A_STAND_IN,
            0 if self._forks else self._workers,
            self._worker.moved_bytes,
        )

    def report_copies(self) -> None:
        if self._forks and self._worker.copied_bytes:
            place = line_here()
            channel.send(
                "worker-copies",
                holder=self._worker.holder,
                workers=self._workers,
                each_bytes=self._worker.copied_bytes,
                file=place.get("file"),
                line=place.get("line"),
            )


class Loaders(events.Listener):
    """`on_change` is called just before a pass begins or ends."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._workers: dict[tuple[Any, ...], workers.Worker | None] = {}
        self._reported: set[tuple[Any, ...]] = set()
        self._passes: dict[int, _Pass] = {}

    def use(self) -> Use:
        return Use(*map(sum, zip(*(each.use() for each in list(self._passes.values())))))

    def before_pass(self, loader: DataLoader[Any]) -> None:
        if loader.num_workers and _kind(loader) not in self._workers:
            with stepping_aside("torch", PURPOSE):
                worker = self._workers[_kind(loader)] = workers.measure(loader)
                if worker is None:
                    channel.caveat("workers-not-measured")

    def pass_began(self, loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        worker = self._workers.get(_kind(loader)) if loader.num_workers else None
        # A subclass with its own `__iter__` may keep its workers too.
        owner = (
            loader
            if loader.persistent_workers or type(loader).__iter__ is not DataLoader.__iter__
            else batches
        )
        if worker is not None and id(owner) not in self._passes:
            with stepping_aside("torch", PURPOSE):
                self._on_change()
                weakref.finalize(owner, self._end, id(owner)).atexit = False
                began = self._passes[id(owner)] = _Pass(loader, worker, batches)
                if _kind(loader) not in self._reported:
                    self._reported.add(_kind(loader))
                    began.report_copies()
        return batches

    def drew_batch(self, dataset: object, samples: int) -> None:
        for each in self._passes.values():
            if each.dataset == id(dataset):
                each.samples = max(each.samples, samples)

    def _end(self, key: int) -> None:
        self._on_change()
        del self._passes[key]


def _pinned_block(size: int) -> int:
    """PyTorch rounds it up to a power of two, unless its settings say that it is too large for that."""
    bounds = re.findall(r"pinned_max_(?:round_threshold|cached_size)_mb\s*:\s*(\d+)", allocator.settings()[1])
    return size if any(size > int(mib) << 20 for mib in bounds) else 1 << (size - 1).bit_length()


def _kind(loader: DataLoader[Any]) -> tuple[Any, ...]:
    """A loader that is made again for each epoch is measured once."""
    dataset = loader.dataset
    return type(dataset), id(type(loader.sampler)), loader.num_workers, loader.batch_size, length(dataset)
