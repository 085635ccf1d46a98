"""`xformers.ops`. It picks FlashAttention 2 where that can run, or else PyTorch's efficient attention."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import attention
from .kernels import plain

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "BlockDiagonalCausalMask",
    "BlockDiagonalMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "SwiGLU",
    "index_select_cat",
    "memory_efficient_attention",
    "scaled_index_add",
    "unbind",
]

AttentionOp = tuple[str, str]
MemoryEfficientAttentionCutlassOp = ("cutlass", "cutlass")
MemoryEfficientAttentionFlashAttentionOp = ("flash", "flash")
unbind = torch.unbind


class AttentionBias:
    """A mask that is never a tensor, and so takes no memory."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def to(self, *_: object, **__: object) -> Any:
        return self

    def make_causal(self, *_: object, **__: object) -> Any:
        return self

    make_causal_from_bottomright = make_local_attention = make_local_attention_from_bottomright = make_causal


class LowerTriangularMask(AttentionBias):
    pass


class LowerTriangularFromBottomRightMask(AttentionBias):
    pass


class BlockDiagonalMask(AttentionBias):
    """Sequences that lie end to end in a batch of one."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int]) -> None:
        self.queries, self.keys = list(map(int, queries)), list(map(int, keys))
        # DINOv2 sets it. It says how many sequences each part of `split` has.
        self._batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, **_: object
    ) -> Any:
        return cls(q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        mask = cls.from_seqlens([it.shape[1] for it in tensors for _ in range(len(it))])
        mask._batch_sizes = [len(it) for it in tensors]
        return mask, torch.cat([it.flatten(0, 1)[None] for it in tensors], 1)

    def split(self, tensor: Tensor) -> list[Tensor]:
        counts, lengths = self._batch_sizes or [1] * len(self.queries), iter(self.queries)
        parts = torch.split(tensor, [sum(itertools.islice(lengths, count)) for count in counts], 1)
        return [part.reshape(count, -1, *part.shape[2:]) for part, count in zip(parts, counts)]


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


class _WholeGradient(torch.autograd.Function):
    """xFormers makes the gradient contiguous before it calls FlashAttention."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


def _flash_can_run(q: Tensor, v: Tensor, bias: object) -> bool:
    width = q.shape[-1]
    suits = q.dtype in attention.HALVES and width == v.shape[-1] and width <= 256 and width % 8 == 0
    return suits and not isinstance(bias, Tensor) and torch.cuda.get_device_capability(q.device)[0] >= 8


def _efficient(q: Tensor, k: Tensor, v: Tensor, bias: object, dropout: float) -> Any:
    starts: list[Any] = [None] * 4
    if isinstance(bias, BlockDiagonalMask):
        sums = [[0, *itertools.accumulate(it)] for it in (bias.queries, bias.keys)]
        starts = [torch.tensor(it, dtype=torch.int32, device=q.device) for it in sums]
        starts += [max(bias.queries), max(bias.keys)]
    trains = torch.is_grad_enabled() and any(it.requires_grad for it in (q, k, v))
    added = bias if isinstance(bias, Tensor) else None
    return torch.ops.aten._efficient_attention_forward(q, k, v, added, *starts, dropout, 0, trains)[0]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Any:
    """Takes [batch, length, width], with heads or with groups and heads before the width."""
    q, k, v = [it[:, :, None] if it.ndim == 3 else it for it in (query, key, value)]
    if query.ndim == 5:
        q, k, v = [it[:, :, :, 0] if it.stride(3) == 0 else it.flatten(2, 3) for it in (q, k, v)]
    if op == MemoryEfficientAttentionCutlassOp or not _flash_can_run(q, v, attn_bias):
        if query.ndim == 3 and isinstance(attn_bias, Tensor):
            attn_bias = attn_bias[:, None]
        k, v = (key.flatten(2, 3), value.flatten(2, 3)) if query.ndim == 5 else (k, v)
        out = _efficient(q, k, v, attn_bias, p)
    else:
        sequences = len(attn_bias.queries) if isinstance(attn_bias, BlockDiagonalMask) else 0
        tensors = [it.squeeze(0) if sequences else it for it in (q, k, v)]
        longest = max(attn_bias.queries) if sequences else q.shape[1]
        out = attention.attend(attention.Options(2, sequences, 1 if p else 0, longest=longest), *tensors)[0]
        out = _WholeGradient.apply(out)
    return out.reshape(*query.shape[:-1], value.shape[-1])


class SwiGLU(torch.nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        **_: Any,
    ) -> None:
        super().__init__()
        self.w12 = torch.nn.Linear(in_features, 2 * hidden_features, bias)
        self.w3 = torch.nn.Linear(hidden_features, out_features or in_features, bias)

    def forward(self, x: Tensor) -> Any:
        gate, value = self.w12(x).chunk(2, -1)
        return self.w3(torch.nn.functional.silu(gate) * value)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([source.index_select(0, index).flatten() for source, index in zip(sources, indices)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Any:
    return _ScaledIndexAdd.apply(input, index, source, scaling)


class _ScaledIndexAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, into: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None) -> Tensor:
        ctx.mark_dirty(into)
        ctx.save_for_backward(index, source, scaling)
        return into

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _, source, scaling = ctx.saved_tensors
        # Autograd sums the scales' gradient down to their shape.
        of_scaling = None if scaling is None else torch.empty_like(source, dtype=scaling.dtype)
        into = [torch.empty_like(source), of_scaling]
        plain([gradient, source], into)
        return gradient, None, *into
