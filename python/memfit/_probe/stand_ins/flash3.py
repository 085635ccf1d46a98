"""`flash_attn_interface`, and the two operators through which PyTorch's own attention uses it."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-untyped-calls
# fmt: off

import torch

from . import attention
from .attention import Options
from .kernels import floats

__all__ = [
    "flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache",
]


def _options(starts=None, splits=1, is_causal=False):
    return Options(3, 0 if starts is None else starts.shape[0] - 1, splits, is_causal=is_causal)


def _result(outputs, gives_sums):
    return outputs[:2] if gives_sums else outputs[0]


def flash_attn_func(
    q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
    sm_margin=0, return_attn_probs=False,
):
    return _result(attention.attend(_options(None, num_splits, causal), q, k, v), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv, softmax_scale=None, causal=False, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, deterministic=False, num_heads_q=None, sm_margin=0,
    return_attn_probs=False,
):
    packed = [qkv] if qkv.ndim == 5 else [qkv[:, :, :num_heads_q], *qkv[:, :, num_heads_q:].chunk(2, 2)]
    return _result(attention.attend(_options(is_causal=causal), *packed), return_attn_probs)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
    sm_margin=0, return_attn_probs=False,
):
    return _result(attention.attend(_options(cu_seqlens_q, num_splits, causal), q, k, v), return_attn_probs)


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
    max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0,
    rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0,
    return_softmax_lse=False,
):
    options = _options(cu_seqlens_q, num_splits)
    return _result(attention.forward(q.detach(), k_cache, v_cache, options, pages=page_table), return_softmax_lse)


def _forward(q, k, v, out, cu_seqlens_q, page_table, num_splits, **_: object):
    pair = attention.forward(q, k, v, _options(cu_seqlens_q, num_splits), out, page_table)
    return *pair, floats(q, 0), floats(q, 0)


def _backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, is_causal, **_: object):
    options = _options(cu_seqlens_q, is_causal=is_causal)
    attention.backward(dout, (q, k, v, out, softmax_lse), (dq, dk, dv), options)
    return tuple(floats(q, 0) for _ in range(5))


def _define(schema, implementation):
    """The implementation gets every argument by name, even those that the dispatcher leaves out."""
    arguments = torch._C.parse_schema(schema).arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    name = _library.define(schema)
    _library.impl(name, lambda *given: implementation(**{**defaults, **dict(zip(defaults, given))}), "CUDA")


def _optional(kind, names):
    return ", ".join(f"{kind}? {name}=None" for name in names.split())


_LENGTHS = _optional("Tensor", "seqused_q seqused_k") + ", " + _optional("int", "max_seqlen_q max_seqlen_k")
_MASK = "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
_library = torch.library.Library("flash_attn_3", "FRAGMENT")
_define(
    "fwd(Tensor q, Tensor k, Tensor v, "
    + _optional("Tensor", "k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new")
    + f", {_LENGTHS}, "
    + _optional("Tensor", "page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary") + ", "
    + _optional("Tensor", "q_descale k_descale v_descale") + f", {_MASK}, "
    "int attention_chunk=0, float softcap=0.0, bool is_rotary_interleaved=False, "
    "Tensor? scheduler_metadata=None, int num_splits=0, bool? pack_gqa=None, int sm_margin=0"
    ") -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
)
_define(
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, "
    + _optional("Tensor", "dq dk dv cu_seqlens_q cu_seqlens_k") + f", {_LENGTHS}, {_MASK}, "
    "float softcap=0.0, bool deterministic=False, int sm_margin=0"
    ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
)
