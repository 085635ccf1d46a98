"""Picks the samples of the costliest batches, given the sizes of each sample.

A *column* holds one size of every sample, such as its length. Padding follows a column's largest
value in the batch, and boxes or nodes follow its sum.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

Column = Sequence[int]
Batch = list[int]

# The chance, by a bound that errs on the safe side, that some batch of a shuffled run has a larger sum.
_RISK = 0.02
_MOST_SIMULATED = 5_000_000
_SHARES_LEFT_OUT = (0.001, 0.01)
_CLEARLY_LARGER = 1.2


def profile(columns: Sequence[Column], batch: Batch) -> tuple[int, ...]:
    """Each column's largest value and sum."""
    values = [list(map(column.__getitem__, batch)) for column in columns]
    return (*map(max, values), *map(sum, values))


def of_order(columns: Sequence[Column], batches: Iterable[Batch]) -> list[Batch]:
    """The worst of those batches, for padding in all columns, and for padding and the sum of the first."""
    profiled = [(profile(columns, batch), batch) for batch in batches if batch]
    count = len(columns)
    costs = (
        lambda it: len(it[1]) * math.prod(it[0][:count]),
        lambda it: len(it[1]) * it[0][0],
        lambda it: it[0][count],
    )
    picked = [max(profiled, key=cost)[1] for cost in costs if profiled]
    return list(map(list, dict.fromkeys(map(tuple, picked))))


def of_shuffling(columns: Sequence[Column], pool: Sequence[int], size: int, batches: int) -> Batch:
    """Holds each column's largest sample, and has a sum that so many batches are not to exceed."""
    main = columns[0]
    largest = list(dict.fromkeys(max(pool, key=column.__getitem__) for column in columns))[:size]
    rest = sorted((sample for sample in pool if sample not in largest), key=main.__getitem__) or largest
    wanted = size - len(largest)
    rest *= -(-wanted // len(rest)) or 1
    missing = _largest_sum([main[it] for it in pool], size, batches) - sum(main[it] for it in largest)
    # The least run of neighbours in size that makes up the sum.
    start, total = 0, sum(main[sample] for sample in rest[:wanted])
    while total < missing and start + wanted < len(rest):
        total += main[rest[start + wanted]] - main[rest[start]]
        start += 1
    return largest + rest[start : start + wanted]


def _largest_sum(sizes: list[int], size: int, batches: int) -> float:
    """A short run is shuffled often enough to meet the risk. The bound is loose where samples are huge."""
    if size > len(sizes) or batches * size / _RISK > _MOST_SIMULATED:
        return sum_bound(Counter(sizes), size, batches)
    values, per_epoch = torch.tensor(sizes, device="cpu"), len(sizes) // size
    generator = torch.Generator("cpu").manual_seed(0)
    orders = (
        torch.randperm(len(sizes), generator=generator, device="cpu")
        for _ in range(math.ceil(batches / per_epoch / _RISK))
    )
    return max(int(values[order[: per_epoch * size]].view(-1, size).sum(1).max()) for order in orders)


def sum_bound(counts: Counter[int], size: int, batches: int) -> float:
    """Chernoff's bound on the sum of `size` random values, which holds without replacement too."""
    top, total = max(counts), sum(counts.values())
    surprise = math.log(max(batches, 1) / _RISK)

    def bound(tilt: float) -> float:
        mean = sum(count * math.exp(tilt * (value - top)) for value, count in counts.items()) / total
        return size * top + (size * math.log(mean) + surprise) / tilt

    return min(size * top, *(bound(1.3**power / max(top, 1)) for power in range(-20, 30)))


def outliers(column: Column, measured: Sequence[int]) -> tuple[float, int] | None:
    """The small share of samples that are clearly larger than the rest, and the largest size of the rest."""
    sizes = sorted(map(column.__getitem__, measured), reverse=True)
    for share in _SHARES_LEFT_OUT:
        count = math.ceil(share * len(sizes))
        if count <= 2 * share * len(sizes) and sizes[0] >= sizes[count] * _CLEARLY_LARGER:
            return share, sizes[count]
    return None


def covers(larger: Sequence[int], smaller: Sequence[int]) -> bool:
    return all(map(operator.ge, larger, smaller))
