"""`flash_attn`. The signatures are the real ones, since Transformers reads them to see what is supported."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-untyped-calls
# fmt: off

import math

from . import attention
from .attention import Options
from .kernels import round_up

__all__ = [
    "_flash_attn_backward", "_flash_attn_forward", "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward", "flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _attend(packed, dropout, is_deterministic, gives_weights, starts=None, longest=None):
    sequences = 0 if starts is None else starts.shape[0] - 1
    shape = [0]
    if gives_weights and dropout:
        lengths = [round_up(int(it), 128) for it in longest or (packed[0].shape[1], packed[-1].shape[1])]
        shape = [sequences or len(packed[0]), packed[0].shape[-2], *lengths]
    options = Options(2, sequences, 1 if dropout else 0, is_deterministic, weights=math.prod(shape))
    out, sums, weights = attention.attend(options, *packed)
    return (out, sums, weights.view(shape)) if gives_weights else out


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):
    return _attend((q, k, v), dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q, kv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):
    return _attend((q, kv), dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):
    return _attend((qkv,), dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
    causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None,
):
    longest = (max_seqlen_q, max_seqlen_k)
    return _attend((q, k, v), dropout_p, deterministic, return_attn_probs, cu_seqlens_q, longest)


def flash_attn_varlen_kvpacked_func(
    q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
    causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False,
):
    longest = (max_seqlen_q, max_seqlen_k)
    return _attend((q, kv), dropout_p, deterministic, return_attn_probs, cu_seqlens_q, longest)


def flash_attn_varlen_qkvpacked_func(
    qkv, cu_seqlens, max_seqlen, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
    softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
):
    return _attend((qkv,), dropout_p, deterministic, return_attn_probs, cu_seqlens, (max_seqlen, max_seqlen))


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):
    out, sums = attention.forward(q.detach(), k_cache, v_cache, Options(splits=num_splits), pages=block_table)
    return (out, sums) if return_softmax_lse else out


# Diffusers and ring attention call the two halves themselves.
def _flash_attn_forward(q, k, v, dropout_p=0.0, *_: object, **__: object):
    return *attention.forward(q, k, v, Options(splits=1 if dropout_p else 0)), q.new_empty(0), None


def _flash_attn_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *_: object, **__: object):
    attention.backward(dout, (q, k, v, out, softmax_lse), (dq, dk, dv), Options())


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
