"""`flash_attn.bert_padding`. Sizes follow from these values, so they are really computed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


class _MoveRows(torch.autograd.Function):
    """Keeps only the indices, and needs none of the sorting that indexing's own backward pass does."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor, padded_count: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.padded_count = rows.shape[0] if padded_count is None else None
        return _move(rows, indices, padded_count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _move(gradient, ctx.saved_tensors[0], ctx.padded_count), None, None


def _move(rows: Tensor, indices: Tensor, padded_count: int | None) -> Tensor:
    if padded_count is None:
        return rows.index_select(0, indices)
    return rows.new_zeros((padded_count, *rows.shape[1:])).index_copy_(0, indices, rows)


def index_first_axis(input: Tensor, indices: Tensor) -> Any:
    return _MoveRows.apply(input, indices, None)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Any:
    return _MoveRows.apply(values, indices, first_axis_dim)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> Any:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, indices = kept.sum(-1, dtype=torch.int32), kept.flatten().nonzero().flatten()
    starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)])
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, starts, int(lengths.max()), attention_mask.sum(-1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Any:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
