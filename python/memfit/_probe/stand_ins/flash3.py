"""`flash_attn_interface`, and the two operators through which PyTorch's own attention uses it."""

# fmt: off
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import attention
from .attention import Options
from .kernels import floats

__all__ = [
    "flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache",
]


def _options(starts: Any = None, splits: int = 1, is_causal: bool = False) -> Any:
    return Options(3, 0 if starts is None else starts.shape[0] - 1, splits, is_causal=is_causal)


def _result(outputs: Any, gives_sums: Any) -> Any:
    return outputs[:2] if gives_sums else outputs[0]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: Any = None, causal: bool = False, qv: Any = None,
    q_descale: Any = None, k_descale: Any = None, v_descale: Any = None, window_size: Any = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: Any = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:
    return _result(attention.attend(_options(None, num_splits, causal), q, k, v), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: Any = None, causal: bool = False, q_descale: Any = None,
    k_descale: Any = None, v_descale: Any = None, window_size: Any = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, deterministic: bool = False, num_heads_q: Any = None, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    packed = [qkv] if qkv.ndim == 5 else [qkv[:, :, :num_heads_q], *qkv[:, :, num_heads_q:].chunk(2, 2)]
    return _result(attention.attend(_options(is_causal=causal), *packed), return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any,
    max_seqlen_k: Any, seqused_q: Any = None, seqused_k: Any = None, softmax_scale: Any = None,
    causal: bool = False, qv: Any = None, q_descale: Any = None, k_descale: Any = None, v_descale: Any = None,
    window_size: Any = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: Any = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:
    return _result(attention.attend(_options(cu_seqlens_q, num_splits, causal), q, k, v), return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any = None, v: Any = None, qv: Any = None,
    rotary_cos: Any = None, rotary_sin: Any = None, cache_seqlens: Any = None, cache_batch_idx: Any = None,
    cache_leftpad: Any = None, page_table: Any = None, cu_seqlens_q: Any = None, cu_seqlens_k_new: Any = None,
    max_seqlen_q: Any = None, rotary_seqlens: Any = None, q_descale: Any = None, k_descale: Any = None,
    v_descale: Any = None, softmax_scale: Any = None, causal: bool = False, window_size: Any = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Any = None, num_splits: int = 0, pack_gqa: Any = None, sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    options = _options(cu_seqlens_q, num_splits)
    outputs = attention.forward(q.detach(), k_cache, v_cache, options, pages=page_table)
    return _result(outputs, return_softmax_lse)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, out: Any, cu_seqlens_q: Any, page_table: Any, num_splits: Any, **_: Any,
) -> Any:
    pair = attention.forward(q, k, v, _options(cu_seqlens_q, num_splits), out, page_table)
    return *pair, floats(q, 0), floats(q, 0)


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Any, softmax_lse: Tensor, dq: Any, dk: Any, dv: Any,
    cu_seqlens_q: Any, is_causal: Any, **_: Any,
) -> Any:
    options = _options(cu_seqlens_q, is_causal=is_causal)
    attention.backward(dout, (q, k, v, out, softmax_lse), (dq, dk, dv), options)
    return tuple(floats(q, 0) for _ in range(5))


def _define(schema: Any, implementation: Any) -> None:
    """The implementation gets every argument by name, even those that the dispatcher leaves out."""
    arguments = torch._C.parse_schema(schema).arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    name = _library.define(schema)
    _library.impl(name, lambda *given: implementation(**{**defaults, **dict(zip(defaults, given))}), "CUDA")


def _optional(kind: Any, names: Any) -> Any:
    return ", ".join(f"{kind}? {name}=None" for name in names.split())


_LENGTHS = _optional("Tensor", "seqused_q seqused_k") + ", " + _optional("int", "max_seqlen_q max_seqlen_k")
_MASK = "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
_library: Any = torch.library.Library("flash_attn_3", "FRAGMENT")  # type: ignore[no-untyped-call]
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
