"""What a fused layer norm or RMS norm allocates, for both FlashAttention's and Apex's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels import floats, kernel, like, processors


class Options(NamedTuple):
    is_rms: bool
    out_dtype: torch.dtype
    # Of the sum of the input and a residual, which is a second output and is kept in the input's place.
    sum_dtype: torch.dtype | None = None
    gives_sum: bool = False
    keeps_output: bool = False
    is_triton: bool = True


_tuned: set[object] = set()


def _tuning(is_triton: int, *tensors: Any) -> list[int]:
    """Triton times each new kind of call, and flushes the card's cache with a buffer meanwhile."""
    kind = tuple(it if it is None else (it.shape[-1], it.dtype) for it in tensors)
    is_new = is_triton and kind not in _tuned
    _tuned.add(kind)
    return [256 << 20] if is_new else []


@kernel
def _forward(x: Tensor, weight: Any, bias: Any, residual: Any, is_triton: int) -> list[int]:
    return _tuning(is_triton, x, weight, bias, residual)


@kernel
def _backward(
    gradient: Tensor, of_total: Any, kept: Tensor, weight: Any, bias: Any, is_triton: int
) -> list[int]:
    parts = 8 * processors(gradient) if is_triton else 16
    partial_gradients = [4 * parts * it.numel() for it in (weight, bias) if it is not None]
    return partial_gradients + _tuning(is_triton, gradient, of_total, kept, weight, bias)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, options: Options) -> Any:
        out = torch.empty_like(x, dtype=options.out_dtype)
        total = torch.empty_like(x, dtype=options.sum_dtype) if options.sum_dtype else None
        statistics = floats(x, 1 if options.is_rms else 2, x.shape[0])
        _forward([x, weight, bias, residual], [out, total, statistics], int(options.is_triton))
        kept = out if options.keeps_output else x if total is None else total
        ctx.save_for_backward(kept, weight, bias, statistics)
        ctx.set_materialize_grads(options.gives_sum)
        ctx.options, ctx.dtypes = options, (x.dtype, None if residual is None else residual.dtype)
        return out, total

    @staticmethod
    def backward(ctx: Any, gradient: Any, of_total: Any) -> Any:
        kept, weight, bias, _ = ctx.saved_tensors
        gradient, (dtype, residual_dtype) = (
            (of_total if gradient is None else gradient).contiguous(),
            ctx.dtypes,
        )
        into = [torch.empty_like(kept, dtype=dtype), like(weight), like(bias)]
        of_residual = torch.empty_like(kept) if residual_dtype not in (None, dtype) else None
        _backward([gradient, of_total, kept, weight, bias], [*into, of_residual], int(ctx.options.is_triton))
        return *into, into[0] if residual_dtype == dtype else of_residual, None


def normalize(rows: Tensor, weight: Any, bias: Any, residual: Any, options: Options) -> Any:
    """Returns the output, and the sum if `options` asks for one."""
    return _Norm.apply(rows, weight, bias, residual, options)
