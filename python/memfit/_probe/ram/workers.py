"""What a loader's workers hold, from one that is forked for the purpose and reads a little."""

from __future__ import annotations

import gc
import hashlib
import itertools
import json
import math
import multiprocessing
import os
import pickle
import random
import select
import signal
import warnings
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from ..core import channel
from ..data.reader import Reader
from ..outline import Outline
from ..trial.passes import length
from . import pages, python_objects

_SAMPLES = 8
_BATCHES = 3
_PATIENCE_SECONDS = 60
# A real worker's threads and queues, and what the parent writes again after the fork.
_UPKEEP_BYTES = 8 << 20
# In the units of `Reader.cost`.
_READING_FOR_COPIES = 200_000
_FEWEST_FOR_COPIES = 128
_EPOCHS_IF_PERSISTENT = 10


class Worker(NamedTuple):
    own_bytes: int
    # Of each tensor in a batch, for one sample.
    field_bytes: list[float]
    # The pages of the parent's that it copies by the end of an epoch, and what lies on them.
    copied_bytes: int
    holder: str
    # Of the data set's tensors, if the worker is not forked.
    moved_bytes: int


def are_forked(loader: DataLoader[Any]) -> bool:
    context = loader.multiprocessing_context or multiprocessing
    return (context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork"


def measure(loader: DataLoader[Any]) -> Worker | None:
    """None if it fails or hangs. The job's own loader will show that."""
    receiving, sending = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of forking with threads, as every loader does.
        child = os.fork()
    if child == 0:
        try:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os.write(sending, json.dumps(_work(loader)).encode())
        finally:
            os._exit(0)
    os.close(sending)
    with open(receiving, "rb", buffering=0) as pipe:
        reply = pipe.read(1 << 16) if select.select([pipe], [], [], _PATIENCE_SECONDS)[0] else b""
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return Worker(*json.loads(reply)) if reply else None


def _work(loader: DataLoader[Any]) -> Worker:
    start = pages.private_bytes()
    torch.set_num_threads(1)
    is_stream = isinstance(loader.dataset, IterableDataset)
    reader = Reader(loader, 0 if is_stream else length(loader.dataset) or 0)
    reader.start_worker()
    size = min(loader.batch_size or _SAMPLES, _SAMPLES)
    if is_stream:
        batches = reader.streamed(size if loader.batch_size else None)
    elif loader.batch_sampler is None:
        batches = (loader.collate_fn(reader.samples([key])[0]) for key in loader.sampler)
    else:
        batches = (reader.collated(list(keys)[:size]) for keys in loader.batch_sampler)
    outlines = map(Outline, itertools.islice(batches, _BATCHES))
    fields = max(
        ([it.numel() * it.element_size() for it in outline.tensors] for outline in outlines), key=sum
    )
    collects = not is_stream and _collects_all(loader, reader)
    if collects:
        gc.collect()
    own_bytes = pages.private_bytes(after_trimming=True) - start + _UPKEEP_BYTES
    count = 1 if loader.batch_sampler is None else size
    copied_bytes, holder = _remembered_copies(loader, reader, collects)
    moved_bytes = 0 if are_forked(loader) else _tensor_bytes(loader.dataset)
    return Worker(own_bytes, [field / count for field in fields[:1000]], copied_bytes, holder, moved_bytes)


def _tensor_bytes(dataset: object) -> int:
    """What pickling it for a new interpreter puts in shared memory."""
    storages: dict[int, int] = {}

    class Counter(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if not isinstance(part, torch.Tensor):
                return None
            if part.device.type == "cpu" and part.layout == torch.strided:
                storages[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
            return 0

    with open(os.devnull, "wb") as nowhere:
        Counter(nowhere, pickle.HIGHEST_PROTOCOL).dump(dataset)
    return sum(storages.values())


def _collects_all(loader: DataLoader[Any], reader: Reader) -> bool:
    """Whether its batches make Python's collector go through every object, which copies the pages of all."""
    young, middle, old = gc.get_threshold()
    if not (gc.isenabled() and young and loader.batch_size and loader.batch_sampler is not None):
        return False
    keys = list(next(iter(loader.batch_sampler)))[:_SAMPLES]
    gc.disable()
    before = len(gc.get_objects(0))
    samples = reader.samples(keys)
    each = (len(gc.get_objects(0)) - before - 1) / len(keys)
    del samples
    gc.enable()
    share = reader.count / loader.num_workers * (_EPOCHS_IF_PERSISTENT if loader.persistent_workers else 1)
    # It starts when enough new containers are alive at once. On average, the parent counted half.
    return each * loader.batch_size > young and each * share > young * middle * max(old, 1) / 2


def _remembered_copies(loader: DataLoader[Any], reader: Reader, collects: bool) -> tuple[int, str]:
    most_bytes, holder = python_objects.within(loader.dataset)
    if not most_bytes or not reader.count:
        return 0, ""
    identity = repr(
        (holder, collects, reader.count, loader.num_workers, type(loader.sampler), loader.persistent_workers)
    )
    # The folders of a search's runs lie side by side.
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    path = channel.path(os.path.join(os.pardir, f"copies-{name}.json"))
    if not os.path.exists(path):
        copied = min(_copies(loader, reader), most_bytes)
        with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
            json.dump(copied, file)
        os.replace(file.name, path)
    with open(path, encoding="utf-8") as file:
        return json.load(file), holder


def _copies(loader: DataLoader[Any], reader: Reader) -> int:
    """Reading an object writes its reference count, and so copies its page."""
    is_in_order = isinstance(loader.sampler, SequentialSampler) and loader.batch_size is not None
    share = (length(loader.sampler) or reader.count) // loader.num_workers
    share *= _EPOCHS_IF_PERSISTENT if loader.persistent_workers and not is_in_order else 1
    half = max(min(share, int(_READING_FOR_COPIES / reader.cost(0))), _FEWEST_FOR_COPIES) // 2
    size, draw = loader.batch_size or 1, random.Random(0).randrange
    levels = [pages.private_bytes(after_trimming=True)]
    for first in (0, half):
        for turn in range(first, first + half):
            in_order = turn // size * size * loader.num_workers + turn % size
            reader.samples([in_order % reader.count if is_in_order else draw(reader.count)])
        levels.append(pages.private_bytes(after_trimming=True))
    early, late = max(levels[1] - levels[0], 1), max(levels[2] - levels[1], 0)
    # Each further stretch finds the same share of its pages copied already.
    kept = 1.0 if is_in_order else min(late / early, 1.0)
    stretches = max(share / half - 2, 0)
    further = stretches if kept == 1 else kept * (1 - math.pow(kept, stretches)) / (1 - kept)
    return int(early + late + late * further)
