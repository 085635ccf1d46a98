"""Prints the bytes that each case keeps after its forward pass, and its peak. Arguments choose cases."""

import functools
import gc
import json
import sys

import torch

CASES = {}


def case(function=None, **variants):
    if function is None:
        return functools.partial(case, **variants)
    CASES[function.__name__] = function
    for name, options in variants.items():
        CASES[f"{function.__name__}_{name}"] = functools.partial(function, **options)
    return function


def tensor(*shape, dtype=torch.float16, trains=True):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=trains)


def qkv(*rows, heads=16, kv_heads=16, width=64, **options):
    return [tensor(*rows, count, width, **options) for count in (heads, kv_heads, kv_heads)]


def starts():
    return torch.tensor([0, 100, 1100, 3000, 4000], device="cuda", dtype=torch.int32)


@case(
    grouped={"kv_heads": 2},
    odd_width={"width": 36},
    wide={"width": 160},
    deterministic={"deterministic": True},
    weights={"dropout_p": 0.1, "return_attn_probs": True},
)
def flash(kv_heads=16, width=64, **options):
    from flash_attn import flash_attn_func

    inputs = qkv(4, 1000, kv_heads=kv_heads, width=width)
    return lambda: flash_attn_func(*inputs, causal=True, **options)


@case(kv={"count": 2}, ragged={"is_ragged": True}, ragged_kv={"count": 2, "is_ragged": True})
def flash_packed(count=3, is_ragged=False):
    import flash_attn

    rows = (4000,) if is_ragged else (4, 1000)
    inputs = [tensor(*rows, 3, 16, 64)] if count == 3 else [tensor(*rows, 16, 64), tensor(*rows, 2, 4, 64)]
    lengths = [starts()] * len(inputs) + [1900] * len(inputs) if is_ragged else []
    name = f"flash_attn_{'varlen_' * is_ragged}{'qkv'[-count:]}packed_func"
    return lambda: getattr(flash_attn, name)(*inputs, *lengths)


@case
def flash_unpadded():
    from flash_attn import flash_attn_varlen_func
    from flash_attn.bert_padding import pad_input, unpad_input

    inputs = qkv(4, 1000, kv_heads=4)
    mask = (torch.arange(1000) < torch.tensor([[1000], [900], [300], [800]])).cuda()

    def run():
        (q, indices, ends, longest, _), (k, *_), (v, *_) = [unpad_input(it, mask) for it in inputs]
        return pad_input(flash_attn_varlen_func(q, k, v, ends, ends, longest, longest), indices, 4, 1000)

    return run


@case(grouped={"queries": 1, "kv_heads": 4})
def flash_cache(queries=16, kv_heads=16):
    from flash_attn import flash_attn_with_kvcache

    q = tensor(2, queries, 16, 128, trains=False)
    _, k, v = qkv(2, 8192, kv_heads=kv_heads, width=128, trains=False)
    return lambda: flash_attn_with_kvcache(q, k, v, cache_seqlens=8000)


@case(compiled={"wrap": torch.compile}, checkpointed={"wrap": None})
def flash_block(wrap=lambda it: it):
    from flash_attn import flash_attn_func
    from torch.utils.checkpoint import checkpoint

    project, x = torch.nn.Linear(1024, 3072).cuda(), tensor(4, 1024, 1024, dtype=torch.float32)

    def run():
        with torch.autocast("cuda", torch.bfloat16):
            return flash_attn_func(*project(x).unflatten(-1, (3, 16, 64)).unbind(2))

    if wrap is torch.compile:
        return wrap(run, fullgraph=True)
    return wrap(run) if wrap else lambda: checkpoint(run, use_reentrant=False)


@case
def flash_rotary():
    from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb

    x, table = tensor(4, 1000, 3, 16, 64), tensor(1000, 32, trains=False)
    layer = RotaryEmbedding(64, device="cuda")
    return lambda: apply_rotary_emb(layer(x * 2)[:, :, 0], table, table)


@case(residual={"dtype": torch.float32})
def flash_norm(dtype=None):
    from flash_attn.ops.triton.layer_norm import RMSNorm

    layer, x = RMSNorm(1024, device="cuda", dtype=torch.float16), tensor(4, 4000, 1024)
    residual = dtype and tensor(4, 4000, 1024, dtype=dtype)
    return lambda: layer(x, residual, prenorm=bool(dtype))


@case(in_place={"inplace_backward": True})
def flash_loss(**options):
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    logits, labels = tensor(1000, 32000), torch.zeros(1000, dtype=torch.long, device="cuda")
    return lambda: CrossEntropyLoss(**options)(logits * 2, labels)


@case(grouped={"kv_heads": 2})
def hopper(kv_heads=16):
    from flash_attn_interface import flash_attn_func

    inputs = qkv(4, 1024, kv_heads=kv_heads)
    return lambda: flash_attn_func(*inputs)


@case
def hopper_through_torch():
    from torch.nn import attention

    attention.activate_flash_attention_impl("FA3")
    inputs = [it.transpose(1, 2) for it in qkv(4, 1024)]
    flash_only = attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION)
    return flash_only(lambda: torch.nn.functional.scaled_dot_product_attention(*inputs))


@case(grouped={"kv_heads": 2}, wide={"width": 160})
def pytorch(kv_heads=16, width=64):
    """PyTorch's own copy of FlashAttention 2."""
    inputs = qkv(4, 1000, kv_heads=kv_heads, width=width)
    return lambda: torch.ops.aten._flash_attention_forward(*inputs, None, None, 1000, 1000, 0, True, False)[0]


@case(
    fp32={"dtype": torch.float32},
    causal={"bias": "causal"},
    bias={"bias": "tensor"},
    blocks={"bias": "blocks"},
    blocks_fp32={"bias": "blocks", "dtype": torch.float32},
    inference={"trains": False},
    wide={"width": 512},
)
def xformers(bias=None, width=64, **options):
    from xformers import ops

    x = tensor(*((1, 4096) if bias == "blocks" else (4, 1024)), 3, 16, width, **options)
    biases = {
        None: lambda: None,
        "causal": ops.LowerTriangularMask,
        "tensor": lambda: tensor(4, 16, 1024, 1024, trains=False),
        "blocks": lambda: ops.fmha.BlockDiagonalMask.from_seqlens([256] * 8 + [64] * 32),
    }
    mask = biases[bias]()
    return lambda: ops.memory_efficient_attention(*ops.unbind(x, 2), mask)


@case
def xformers_cross():
    """As Diffusers calls it."""
    from xformers.ops import memory_efficient_attention

    inputs = [tensor(32, length, 40) for length in (4096, 77, 77)]
    return lambda: memory_efficient_attention(*inputs, attn_bias=None, op=None, scale=0.1)


@case
def xformers_depth():
    """DINOv2's stochastic depth."""
    from xformers.ops import index_select_cat, scaled_index_add

    x, scales, index = tensor(64, 256, 512), tensor(512), torch.arange(40, device="cuda")
    picked = lambda: index_select_cat([x.flatten(1)], [index]).view(40, 256, 512)  # noqa: E731
    return lambda: scaled_index_add(x * 2, index, picked(), scales)


@case(rms={"name": "FusedRMSNorm"})
def apex_norm(name="FusedLayerNorm"):
    from apex import normalization

    layer, x = getattr(normalization, name)(1024).cuda(), tensor(4, 1024, 1024, dtype=torch.float32)
    return torch.autocast("cuda", torch.bfloat16)(lambda: layer(x))


@case(lamb={"name": "FusedLAMB"}, sgd={"name": "FusedSGD"})
def apex_step(name="FusedAdam"):
    import apex

    weight = tensor(4096, 1024)
    weight.grad = torch.zeros_like(weight)
    return getattr(apex.optimizers, name)([weight], lr=0.1).step


def requested(figure):
    return torch.cuda.memory_stats().get(f"requested_bytes.all.{figure}", 0)


def measure(name):
    gc.collect()
    torch.cuda.empty_cache()
    run = CASES[name]()
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    result = run()
    kept = requested("current") - before
    results = result if isinstance(result, tuple) else (result,)
    out = results[0]
    if out is not None and out.requires_grad:
        out.backward(torch.ones_like(out))
    return kept, requested("peak") - before


def chosen(name):
    return any(name == it or (it.endswith("*") and name.startswith(it[:-1])) for it in sys.argv[1:])


print(json.dumps({name: measure(name) for name in CASES if chosen(name)}))
