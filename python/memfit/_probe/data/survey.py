"""Measures a data set's samples, once for all the trials of a search."""

from __future__ import annotations

import array
import hashlib
import itertools
import math
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core import channel
from ..integrations import datasets
from ..outline import Outline, Path
from .reader import Reader

# In the units of the follower's bounds: for one data set, and for all of a run.
_MOST_WORK = 500_000
_MOST_WORK_IN_ALL = 1_000_000
# Files that are slow to decode get this share, if they all turn out the same size.
_SHARE_IF_ALIKE = 0.2
_SLOW = 50
# Samples whose sizes are random are drawn again and again, up to this share.
_SHARE_FOR_DRAWS = 0.4
_MOST_SAMPLES = 20_000_000
_MOST_ROUNDS = 100
_MOST_COLUMNS = 4
_PROBES = 4


class Survey(NamedTuple):
    # The draws that were measured.
    measured: Sequence[int]
    # The sizes that vary, the most uneven first, by draw. What was not measured has 0.
    columns: list[Sequence[int]]
    # The sizes of a few draws, the largest among them, which tell whether it still holds.
    checks: dict[int, dict[Path, int]]
    work: float = 0


class Look(NamedTuple):
    """At a few samples."""

    sizes: list[dict[Path, int]]
    is_random: bool
    is_on_card: bool
    # It holds no text, and nothing else that stacking would let differ in size.
    is_all_tensors: bool
    cost: float


def probes(count: int) -> list[int]:
    return list(itertools.islice(_spread(count), _PROBES))


def look(reader: Reader) -> Look:
    indices = probes(reader.count)
    outlines = [reader.measure(index) for index in indices]
    sizes = [outline.sizes for outline in outlines]
    if any(tensor.is_cuda for outline in outlines for tensor in outline.tensors):
        return Look(sizes, False, True, False, 1)
    is_random = sizes != [reader.measure(index + reader.count).sizes for index in indices]
    is_all_tensors = all(type(trait) is tuple for trait in outlines[0].traits.values())
    return Look(sizes, is_random, False, is_all_tensors, reader.cost(indices[-1]))


def holds(reader: Reader, checks: dict[int, dict[Path, int]]) -> bool:
    return all(reader.measure(draw).sizes == sizes for draw, sizes in checks.items())


class Surveyor:
    def __init__(self, effort: float) -> None:
        self._effort, self._left = effort, _MOST_WORK_IN_ALL * effort
        self._alike: Counter[str] = Counter()

    def survey(self, reader: Reader, first: Look) -> Survey:
        identity = repr((type(reader.dataset).__name__, reader.count, first.sizes))
        self._alike[identity] += 1
        name = hashlib.sha256(f"{identity} {self._alike[identity]}".encode()).hexdigest()[:16]
        path = os.path.join(channel.setting("notes_folder"), f"survey-{name}.pickle")
        found = None
        if os.path.exists(path):
            with open(path, "rb") as file:
                found = Survey(*pickle.load(file))
        # The size that is searched for may be the length at which samples are cut.
        if found is None or not holds(reader, found.checks):
            found = _measure(reader, first, min(_MOST_WORK * self._effort, self._left))
            largest = [max(found.measured, key=column.__getitem__) for column in found.columns]
            found.checks.update(
                {it: reader.measure(it).sizes for it in (*found.measured[:_PROBES], *largest)}
            )
            # Other trials may be reading it, or writing it too.
            with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as unfinished:
                pickle.dump(tuple(found), unfinished)
            os.replace(unfinished.name, path)
        self._left -= found.work
        return found


def _measure(reader: Reader, first: Look, budget: float) -> Survey:
    count = reader.count
    if count > _MOST_SAMPLES:
        return Survey([], [], {})
    lists, texts = datasets.lengths(reader.dataset)
    if lists and not texts and not first.is_random:
        return Survey(range(count), _varying(lists, range(count)), {})
    again = min(count * _MOST_ROUNDS, int(budget * _SHARE_FOR_DRAWS / first.cost)) if first.is_random else 0
    draws = max(count, again)
    affordable = min(draws, max(int(budget / first.cost), _PROBES))
    # Where not all can be measured, the longest texts come first.
    order = sorted(range(count), key=texts[0].__getitem__, reverse=True) if texts else _spread(count)
    later = range(count, max(affordable, count))
    columns: dict[Path, array.array[int]] = {}
    measured = array.array("Q")
    for tried, draw in enumerate(itertools.islice(itertools.chain(order, later), affordable)):
        may_end = tried == int(affordable * _SHARE_IF_ALIKE) + _PROBES and first.cost > _SLOW
        if may_end and affordable < count and not _varying(list(columns.values()), measured):
            break
        try:
            sizes = reader.measure(draw, first.is_random).sizes
        except Exception:  # It is the job's to meet a broken sample, if its run comes to it.
            continue
        for path, size in sizes.items():
            if path not in columns:
                columns[path] = array.array("I", bytes(4 * (count + len(later))))
            columns[path][draw] = min(size, 0xFFFFFFFF)
        measured.append(draw)
    return Survey(measured, _varying(list(columns.values()), measured), {}, len(measured) * first.cost)


def _varying(columns: list[Sequence[int]], measured: Sequence[int]) -> list[Sequence[int]]:
    unevenness: dict[tuple[int, ...], tuple[float, Sequence[int]]] = {}
    for column in columns:
        values = tuple(map(column.__getitem__, measured))
        if values and min(values) != max(values):
            unevenness[values] = (max(values) * len(values) / sum(values), column)
    ranked = sorted(unevenness.values(), key=lambda pair: -pair[0])
    return [column for _, column in ranked[:_MOST_COLUMNS]]


def _spread(count: int) -> Iterator[int]:
    """Every index once, spread out from the start. The ends come first, since the data may be sorted."""
    stride = next(step for step in itertools.count(int(count * 0.618) or 1) if math.gcd(step, count) == 1)
    middle = (index for turn in range(1, count) if (index := turn * stride % count) != count - 1)
    return itertools.chain(dict.fromkeys((0, count - 1)), middle)


def describe(largest: Outline, usual: Outline) -> str:
    """The part of a sample that exceeds another's most, such as "512 tokens"."""
    ratios = {path: size / max(usual.sizes.get(path, 0), 1) for path, size in largest.sizes.items()}
    path = max(ratios, key=lambda path: (ratios[path], largest.sizes[path] > 1))
    part, size = path[:-2], largest.sizes[path]
    trait = largest.traits.get(part)
    shape = [length for key, length in largest.sizes.items() if key[:-2] == part and key[-1] != "all"]
    shape = shape[1:] if len(shape) > 1 and shape[0] == 1 else shape
    if trait is str:
        return f"{size:,} characters"
    if isinstance(trait, tuple) and len(shape) == 1 and not trait[0].is_floating_point:
        return f"{size:,} tokens"
    name = next((f"`{key}`" for key in reversed(part) if isinstance(key, str)), "a part")
    return f"{name} of size {' x '.join(f'{length:,}' for length in shape)}"
