"""Batches of sequences that vary in length: padding, and grouping under a token budget."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import Sampler, default_collate

from . import _core, _nested
from ._arguments import optional_number, whole_number

# What Hugging Face's models and `cross_entropy` expect, whatever pads the tokens.
_CUSTOMARY_PADDING = {"attention_mask": 0, "token_type_ids": 0, "special_tokens_mask": 1, "labels": -100}


class Padded(NamedTuple):
    """A padded field and its mask. `predict` passes them to the model as two arguments."""

    values: torch.Tensor
    mask: torch.Tensor


def is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return all(
            isinstance(item, numbers.Number) or (isinstance(item, list) and is_sequence(item))
            for item in value
        )
    return getattr(value, "ndim", 0) > 0


class PadCollate:
    """A `collate_fn` that pads each sequence in the samples to the longest of the batch.

    A sample is a sequence (a tensor, array or list of numbers), or a tuple, dict or dataclass that holds
    some. `pad_value` is one number, or a dict by key or position. With `mask`, the first sequence
    becomes a pair `(values, mask)`, true at real tokens; a dict gets `attention_mask` instead.
    """

    def __init__(
        self,
        *,
        side: Literal["left", "right"] = "right",
        pad_value: float | Mapping[Any, float] = 0,
        batch_first: bool = True,
        mask: bool = False,
        multiple_of: int = 1,
    ) -> None:
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}")
        if not isinstance(pad_value, (numbers.Number, Mapping)):
            raise TypeError(f"pad_value must be a number or a dict of numbers, not {pad_value!r}")
        self.side = side
        self.pad_value = pad_value
        self.batch_first = batch_first
        self.mask = mask
        self.multiple_of = whole_number("multiple_of", multiple_of)

    def __call__(self, samples: Sequence[Any]) -> Any:
        if len(samples) == 0:
            raise ValueError("cannot collate an empty batch")
        return self._collate(samples, None, self.mask)

    def _collate(self, samples: Sequence[Any], key: Any, masked: bool) -> Any:
        first = samples[0]
        if all(map(is_sequence, samples)):
            padded = self._pad(samples, key)
            return Padded(padded, self._mask(samples)) if masked else padded
        fields = _nested.parts(first)
        if fields is None or (isinstance(first, list) and isinstance(first[0] if first else "", str)):
            is_number = isinstance(first, numbers.Number) or (
                hasattr(first, "ndim") and not isinstance(first, str)
            )
            with torch.no_grad():
                return default_collate(list(samples)) if is_number else list(samples)
        rows = [_nested.parts(sample) or {} for sample in samples]
        for row in rows:
            if row.keys() != fields.keys():
                raise ValueError(
                    f"the samples of a batch have different fields: {list(fields)} and {list(row)}"
                )
        columns = {name: [row[name] for row in rows] for name in fields}
        main = (
            "input_ids"
            if "input_ids" in fields
            else next((name for name in fields if _holds_sequence(fields[name])), None)
        )
        adds_key = masked and isinstance(first, Mapping) and main is not None and is_sequence(fields[main])
        batch = {
            name: self._collate(column, name, masked and name == main and not adds_key)
            for name, column in columns.items()
        }
        if adds_key and "attention_mask" not in batch:
            batch["attention_mask"] = self._mask(columns[main])
        return _nested.rebuilt(first, batch)

    def _pad(self, samples: Sequence[Any], key: Any) -> torch.Tensor:
        customary = _CUSTOMARY_PADDING.get(key)
        if isinstance(self.pad_value, Mapping):
            value = self.pad_value.get(key, customary or 0)
        else:
            value = self.pad_value if customary is None else customary
        return self._stack([torch.as_tensor(sample).detach() for sample in samples], value)

    def _mask(self, samples: Sequence[Any]) -> torch.Tensor:
        device = samples[0].device if isinstance(samples[0], torch.Tensor) else None
        return self._stack(
            [torch.ones(len(sample), dtype=torch.bool, device=device) for sample in samples], False
        )

    def _stack(self, sequences: list[torch.Tensor], value: float) -> torch.Tensor:
        # An empty list says nothing about its type or its items' shape.
        filled = [sequence for sequence in sequences if len(sequence)] or sequences
        first, dtype = filled[0], filled[0].dtype
        for sequence in filled:
            if sequence.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"sequences may differ only in their first dimension, but a batch has shapes "
                    f"{tuple(first.shape)} and {tuple(sequence.shape)}"
                )
            dtype = torch.promote_types(dtype, sequence.dtype)
        longest = -(-max(map(len, sequences)) // self.multiple_of) * self.multiple_of
        sizes = (len(sequences), longest) if self.batch_first else (longest, len(sequences))
        batch = torch.full((*sizes, *first.shape[1:]), value, dtype=dtype, device=first.device)
        for row, sequence in zip(batch if self.batch_first else batch.transpose(0, 1), sequences):
            if len(sequence):
                row.narrow(0, longest - len(sequence) if self.side == "left" else 0, len(sequence)).copy_(
                    sequence
                )
        return batch


def _holds_sequence(value: Any) -> bool:
    return is_sequence(value) or any(map(_holds_sequence, (_nested.parts(value) or {}).values()))


def length_of(sample: Any) -> int:
    """The length of the longest sequence in a sample."""
    if is_sequence(sample):
        return len(sample)
    fields = (_nested.parts(sample) or {}).values()
    return max((length_of(field) for field in fields), default=0)


class TokenBudgetSampler(Sampler[list[int]]):
    """A `batch_sampler` that groups similar lengths, so that size times longest is at most `max_tokens`.

    Every rank gets the same number of batches. `rank` and `world_size` default to those of
    `torch.distributed`. Call `set_epoch` for another order. Unshuffled, the longest come first.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        max_tokens: int,
        *,
        max_batch_size: int | None = None,
        multiple_of: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if rank is None and world_size != 1 and not distributed:
            raise ValueError("pass rank with world_size, or call torch.distributed.init_process_group first")
        if rank is None:
            rank = torch.distributed.get_rank() if world_size != 1 else 0
        self._rank = whole_number("rank", rank, least=0)
        if self._rank >= whole_number("world_size", world_size):
            raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
        listed = lengths.tolist() if hasattr(lengths, "tolist") else lengths
        self._grouping = (
            [whole_number("each length", length, least=0) for length in listed],
            whole_number("max_tokens", max_tokens),
            optional_number("max_batch_size", max_batch_size),
            whole_number("multiple_of", multiple_of),
            world_size,
        )
        self._seed = int(seed) if shuffle else None
        self._epoch = 0
        self._steps = len(self._batches())

    def set_epoch(self, epoch: int) -> None:
        self._epoch = whole_number("epoch", epoch, least=0)

    def _batches(self) -> list[list[int]]:
        # An odd multiplier keeps the epochs of neighbouring seeds apart.
        seed = None if self._seed is None else (self._seed * 0x9E3779B97F4A7C15 + self._epoch) % (1 << 64)
        return _core.token_batches(*self._grouping, self._rank, seed)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches())

    def __len__(self) -> int:
        return self._steps
