"""Reads the data given to `predict` as batches, each with its samples' places in the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from .. import _nested
from .._sequences import TokenBudgetSampler, length_of
from .rows import as_tensor

_DEFAULT_BATCH_SIZE = 32


@dataclass
class Batches:
    # Without indices, the samples come in order.
    items: Iterable[tuple[Any, Sequence[int] | None]]
    samples: int | None
    batch_dim: int


def read(
    data: Any,
    batch_size: int | None,
    max_tokens: int | None,
    lengths: Iterable[int] | None,
    collate_fn: Callable[[list[Any]], Any] | None,
    batch_dim: int | None,
) -> Batches:
    asks_for_batching = any(option is not None for option in (batch_size, max_tokens, lengths, collate_fn))
    if batch_dim is None:
        batch_dim = 0 if getattr(getattr(data, "collate_fn", collate_fn), "batch_first", True) else 1
    if isinstance(data, (str, bytes)) or not (isinstance(data, Iterable) or _is_indexed(data)):
        raise TypeError(f"data must be a loader, data set, tensor or iterable, not {type(data).__name__}")
    if isinstance(data, DataLoader):
        if asks_for_batching:
            raise ValueError("a DataLoader makes its own batches; pass its dataset to have predict make them")
        return _from_loader(data, batch_dim)
    if lengths is not None and max_tokens is None:
        raise ValueError("lengths is only used with max_tokens; pass both")
    if isinstance(data, Mapping) or hasattr(data, "ndim"):
        data = _Columns(data, batch_dim if collate_fn is None else 0)
    if not asks_for_batching and (
        isinstance(data, (list, tuple)) or not (_is_indexed(data) or isinstance(data, Dataset))
    ):
        return Batches(zip(data, repeat(None)), None, batch_dim)

    if max_tokens is not None:
        if collate_fn is None or not _is_indexed(data):
            raise ValueError(
                "max_tokens needs data with a length and an index, and a collate_fn that pads, "
                "such as memfit.PadCollate(pad_value=..., mask=True)"
            )
        return Batches(_by_length(data, max_tokens, batch_size, lengths, collate_fn), len(data), batch_dim)
    collate = collate_fn or (data.collate if isinstance(data, _Columns) else default_collate)
    samples = (data[index] for index in range(len(data))) if _is_indexed(data) else iter(data)
    groups = iter(lambda: list(islice(samples, batch_size or _DEFAULT_BATCH_SIZE)), [])
    return Batches(
        zip(map(collate, groups), repeat(None)), len(data) if _is_indexed(data) else None, batch_dim
    )


def _is_indexed(data: Any) -> bool:
    return hasattr(data, "__getitem__") and isinstance(data, Sized) and not isinstance(data, IterableDataset)


def _from_loader(loader: DataLoader[Any], batch_dim: int) -> Batches:
    if isinstance(loader.batch_sampler, TokenBudgetSampler):
        if not getattr(loader, "in_order", True):
            raise ValueError("the samples' order cannot be restored from a DataLoader with in_order=False")
        groups = list(loader.batch_sampler)
        return Batches(zip(loader, groups), sum(map(len, groups)), batch_dim)
    counted = loader.batch_size is not None and not loader.drop_last and isinstance(loader.sampler, Sized)
    return Batches(zip(loader, repeat(None)), len(loader.sampler) if counted else None, batch_dim)  # type: ignore[arg-type]


def _by_length(
    data: Any,
    max_tokens: int,
    batch_size: int | None,
    lengths: Iterable[int] | None,
    collate: Callable[[list[Any]], Any],
) -> Iterator[tuple[Any, list[int]]]:
    if lengths is None:
        lengths = [length_of(data[index]) for index in range(len(data))]
        if lengths and not any(lengths):
            raise ValueError("found no sequence in the samples to measure; pass lengths, in tokens")
    lengths = list(lengths)
    if len(lengths) != len(data):
        raise ValueError(f"there are {len(lengths)} lengths for {len(data)} samples")
    # Here the budget is only a grouping: a sample over it runs alone.
    alone = [[index] for index, length in enumerate(lengths) if length > max_tokens]
    rest = [index for index, length in enumerate(lengths) if length <= max_tokens]
    sampler = TokenBudgetSampler(
        [lengths[index] for index in rest], max_tokens, max_batch_size=batch_size, shuffle=False, world_size=1
    )
    groups = alone + [[rest[place] for place in group] for group in sampler]
    return ((collate([data[index] for index in group]), group) for group in groups)


class _Columns:
    """A tensor, or a mapping of tensors or lists, read as samples."""

    def __init__(self, columns: Any, batch_dim: int) -> None:
        self._batch_dim = batch_dim
        self._columns = dict(columns) if isinstance(columns, Mapping) else {None: columns}
        for key, column in self._columns.items():
            if isinstance(column, torch.Tensor) and column.ndim > batch_dim:
                self._columns[key] = column.detach().movedim(batch_dim, 0)
        sizes = {key: len(column) for key, column in self._columns.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"the columns of the data differ in length: {sizes}")
        self._length = max(sizes.values(), default=0)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        sample = {key: as_tensor(column[index]) for key, column in self._columns.items()}
        return sample.get(None, sample)

    def collate(self, samples: list[Any]) -> Any:
        def placed(value: Any) -> Any:
            moves = isinstance(value, torch.Tensor) and value.ndim > self._batch_dim
            return value.movedim(0, self._batch_dim).contiguous() if moves else value

        return _nested.mapped(placed, default_collate(samples))
