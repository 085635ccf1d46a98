"""FlashAttention's layers in Triton: rotary embeddings, norms and the cross-entropy loss."""

# fmt: off
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import norms
from .kernels import floats, plain, with_whole_rows

__all__ = [
    "CrossEntropyLoss", "RMSNorm", "RotaryEmbedding", "apply_rotary", "apply_rotary_emb",
    "apply_rotary_emb_func", "apply_rotary_emb_kv_", "apply_rotary_emb_qkv_", "cross_entropy_loss",
    "layer_norm_fn", "rms_norm_fn",
]


def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int = 0, cu_seqlens: Any = None,
    max_seqlen: Any = None, interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Any:
    if inplace:
        return x
    out = torch.empty_like(x)
    plain([x, cos, sin], [out])
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return apply_rotary(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return apply_rotary(gradient, *ctx.saved_tensors), None, None


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False, *_: Any, **__: Any,
) -> Any:
    return x if inplace else _Rotate.apply(x, cos, sin)


def apply_rotary_emb_qkv_(qkv: Tensor, *_: Any, **__: Any) -> Any:
    """It works in place, in both directions."""
    return qkv


apply_rotary_emb_func, apply_rotary_emb_kv_ = apply_rotary_emb, apply_rotary_emb_qkv_


class RotaryEmbedding(torch.nn.Module):
    """Models subclass it, and use its private names."""

    def __init__(
        self, dim: Any, base: float = 10000.0, interleaved: bool = False, scale_base: Any = None,
        device: Any = None, **_: Any,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, base, interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.scale = self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = None
        self._seq_len_cached = 0

    def _compute_inv_freq(self, device: Any = None) -> Any:
        return self.base ** (torch.arange(0, self.dim, 2, device=device) / -self.dim)

    def _update_cos_sin_cache(self, seqlen: Any, device: Any = None, dtype: Any = None) -> None:
        if seqlen > self._seq_len_cached:
            self._seq_len_cached = seqlen
            for name in ("_cos_cached", "_sin_cached"):
                setattr(self, name, torch.empty(seqlen, self.dim // 2, device=device, dtype=dtype))

    def forward(
        self, qkv: Tensor, kv: Any = None, seqlen_offset: Any = 0, max_seqlen: Any = None,
        num_heads_q: Any = None,
    ) -> Any:
        length = max_seqlen or qkv.shape[1] + (seqlen_offset if isinstance(seqlen_offset, int) else 0)
        self._update_cos_sin_cache(length, qkv.device, qkv.dtype)
        return qkv if kv is None else (qkv, kv)


def layer_norm_fn(
    x: Tensor, weight: Any, bias: Any, residual: Any = None, x1: Any = None, weight1: Any = None,
    bias1: Any = None, eps: float = 1e-06, dropout_p: float = 0.0, rowscale: Any = None,
    prenorm: bool = False, residual_in_fp32: bool = False, zero_centered_weight: bool = False,
    is_rms_norm: bool = False, return_dropout_mask: bool = False, out_dtype: Any = None,
) -> Any:
    if x1 is not None or weight1 is not None or return_dropout_mask:
        raise NotImplementedError("memfit's stand-in for flash_attn has no parallel norms or dropout masks")
    sum_dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    has_sum = residual is not None or sum_dtype != x.dtype or dropout_p > 0 or rowscale is not None
    options = norms.Options(is_rms_norm, out_dtype or x.dtype, sum_dtype if has_sum else None, prenorm)
    rows = with_whole_rows(x.reshape(-1, x.shape[-1]))
    added = None if residual is None else with_whole_rows(residual.reshape(rows.shape))
    out, total = norms.normalize(rows, weight, bias, added, options)
    return (out.view(x.shape), total.view(x.shape) if has_sum else x) if prenorm else out.view(x.shape)


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **{**kwargs, "is_rms_norm": True})


class RMSNorm(torch.nn.Module):
    def __init__(
        self, hidden_size: Any, eps: float = 1e-05, dropout_p: float = 0.0,
        zero_centered_weight: bool = False, device: Any = None, dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.dropout_p, self.bias = eps, dropout_p, None
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Any = None, prenorm: bool = False, residual_in_fp32: bool = False,
    ) -> Any:
        return rms_norm_fn(
            x, self.weight, None, residual, dropout_p=self.dropout_p if self.training else 0.0,
            prenorm=prenorm, residual_in_fp32=residual_in_fp32,
        )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, is_in_place: Any) -> Any:
        logits = with_whole_rows(logits)
        losses, sums, z_losses = [floats(logits, logits.shape[0]) for _ in range(3)]
        plain([logits, labels], [losses, sums, z_losses])
        ctx.save_for_backward(logits, labels, sums)
        ctx.mark_non_differentiable(z_losses)
        ctx.is_in_place = is_in_place
        return losses, z_losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> Any:
        logits, labels, sums = ctx.saved_tensors
        if ctx.is_in_place:
            return logits, None, None
        into = torch.empty_like(logits)
        plain([gradient, logits, labels, sums], [into])
        return into, None, None


def cross_entropy_loss(
    logits: Tensor, labels: Tensor, precomputed_lse: Any = None, label_smoothing: float = 0.0,
    logit_scale: float = 1.0, lse_square_scale: float = 0.0, ignore_index: int = -100,
    inplace_backward: bool = False, process_group: Any = None,
) -> Any:
    return _CrossEntropy.apply(logits, labels, inplace_backward)


class CrossEntropyLoss(torch.nn.Module):
    def __init__(
        self, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0,
        logit_scale: float = 1.0, lse_square_scale: float = 0.0, inplace_backward: bool = False,
        process_group: Any = None, return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.inplace_backward, self.return_z_loss = inplace_backward, return_z_loss

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Any = None) -> Any:
        losses = cross_entropy_loss(input, target, inplace_backward=self.inplace_backward)
        loss, z_loss = [it if self.reduction == "none" else it.sum() for it in losses]
        return (loss, z_loss) if self.return_z_loss else loss
