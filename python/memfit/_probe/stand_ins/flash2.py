"""`flash_attn`. The signatures are the real ones, since Transformers reads them to see what is supported."""

# fmt: off
from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from . import attention
from .attention import Options
from .kernels import round_up

__all__ = [
    "_flash_attn_backward", "_flash_attn_forward", "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward", "flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _attend(
    packed: Any, dropout: Any, is_deterministic: Any, gives_weights: Any, starts: Any = None,
    longest: Any = None,
) -> Any:
    sequences = 0 if starts is None else starts.shape[0] - 1
    shape = [0]
    if gives_weights and dropout:
        lengths = [round_up(int(it), 128) for it in longest or (packed[0].shape[1], packed[-1].shape[1])]
        shape = [sequences or len(packed[0]), packed[0].shape[-2], *lengths]
    options = Options(2, sequences, 1 if dropout else 0, is_deterministic, weights=math.prod(shape))
    out, sums, weights = attention.attend(options, *packed)
    return (out, sums, weights.view(shape)) if gives_weights else out


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False,
    window_size: Any = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend((q, k, v), dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False,
    window_size: Any = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend((q, kv), dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False,
    window_size: Any = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend((qkv,), dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any,
    max_seqlen_k: Any, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False,
    window_size: Any = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Any = None,
) -> Any:
    longest = (max_seqlen_q, max_seqlen_k)
    return _attend((q, k, v), dropout_p, deterministic, return_attn_probs, cu_seqlens_q, longest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any,
    dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False, window_size: Any = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    longest = (max_seqlen_q, max_seqlen_k)
    return _attend((q, kv), dropout_p, deterministic, return_attn_probs, cu_seqlens_q, longest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Any, max_seqlen: Any, dropout_p: float = 0.0, softmax_scale: Any = None,
    causal: bool = False, window_size: Any = (-1, -1), softcap: float = 0.0, alibi_slopes: Any = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    return _attend((qkv,), dropout_p, deterministic, return_attn_probs, cu_seqlens, (max_seqlen, max_seqlen))


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any = None, v: Any = None, rotary_cos: Any = None,
    rotary_sin: Any = None, cache_seqlens: Any = None, cache_batch_idx: Any = None, cache_leftpad: Any = None,
    block_table: Any = None, softmax_scale: Any = None, causal: bool = False, window_size: Any = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Any = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    out, sums = attention.forward(q.detach(), k_cache, v_cache, Options(splits=num_splits), pages=block_table)
    return (out, sums) if return_softmax_lse else out


# Diffusers and ring attention call the two halves themselves.
def _flash_attn_forward(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, *_: Any, **__: Any) -> Any:
    return *attention.forward(q, k, v, Options(splits=1 if dropout_p else 0)), q.new_empty(0), None


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Any, softmax_lse: Tensor, dq: Any, dk: Any, dv: Any,
    *_: Any, **__: Any,
) -> None:
    attention.backward(dout, (q, k, v, out, softmax_lse), (dq, dk, dv), Options())


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
