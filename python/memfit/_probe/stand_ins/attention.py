"""What FlashAttention 2 and 3 allocate. Tensors are [batch, length, heads, width], or ragged: no batch."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels import floats, kernel, processors, round_up, with_whole_rows

HALVES = (torch.float16, torch.bfloat16)


class Options(NamedTuple):
    version: int = 2
    sequences: int = 0  # In ragged tensors.
    splits: int = 0  # Of the keys. With 0 the kernel chooses.
    is_deterministic: bool = False
    is_causal: bool = False
    weights: int = 0  # How many attention weights to return, which only tests ask for.
    # Of the queries, from xFormers only. It pads the sums of ragged tensors so, and gives them a gradient.
    longest: int = 0


def _check(q: Tensor, k: Tensor, v: Tensor, version: int) -> None:
    """The real kernels refuse these, so a job that fails on a card fails here."""
    if torch.cuda.get_device_capability(q.device)[0] < 8:
        raise RuntimeError("FlashAttention needs an Ampere card or a later one")
    if q.dtype not in HALVES and (version, q.dtype) != (3, torch.float8_e4m3fn):
        raise RuntimeError(f"FlashAttention takes fp16 or bf16, and got {q.dtype}")
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("FlashAttention needs queries, keys and values of one type")
    if q.shape[-1] > 256 or q.shape[-2] % k.shape[-2] or (version == 2 and v.shape != k.shape):
        raise RuntimeError(f"FlashAttention cannot take the shapes {q.shape}, {k.shape} and {v.shape}")


def _padded_width(width: int, version: int) -> int:
    return max(round_up(width, 32 if width <= 128 else 64), 64 if version == 3 else 0)


def _splits(q: Tensor, k: Tensor, keys: int) -> int:
    """Too few queries to fill the card are spread over parts of the keys: the fewest that fill it well."""
    batch, length, heads, width = q.shape
    if length == 1:  # The heads of a group then count as its queries.
        length, heads = heads // k.shape[-2], k.shape[-2]
    tiles, slots = batch * heads * math.ceil(length / 64), 2 * processors(q)
    blocks = math.ceil(keys / (256 if width <= 64 else 128 if width <= 128 else 64))
    if not (blocks and 0 < tiles < 0.8 * slots):
        return 1
    use = {
        count: tiles * count / round_up(tiles * count, slots)
        for count in range(1, min(128, slots, blocks) + 1)
        if count == 1 or math.ceil(blocks / count) != math.ceil(blocks / (count - 1))
    }
    return next(count for count in use if use[count] >= 0.85 * max(use.values()))


@kernel
def _forward(q: Tensor, k: Tensor, v: Tensor, keys: int, version: int, splits: int) -> list[int]:
    _check(q, k, v, version)
    splits = splits or (_splits(q, k, keys) if q.ndim == 4 else 1)
    sums = 4 * splits * math.prod(q.shape[:-1])
    return [sums, sums * _padded_width(v.shape[-1], version)] if splits > 1 else []


def _rows(tensor: Tensor, sequences: int, tile: int) -> int:
    """Over all heads, with each sequence padded to whole tiles."""
    rows = len(tensor) + tile * sequences if sequences else len(tensor) * round_up(tensor.shape[1], tile)
    return rows * tensor.shape[-2]


@kernel
def _backward(
    q: Tensor, k: Tensor, v: Tensor, _gradient: Tensor, _out: Tensor, _: Tensor, *numbers: Any
) -> list[int]:
    options = Options(*numbers)
    width = _padded_width(max(q.shape[-1], v.shape[-1]), options.version)
    group = q.shape[-2] // k.shape[-2]
    if options.version == 3:
        tile = 128 if width == 64 else 80 if width == 128 and not options.is_causal else 64
        sums = 4 * _rows(q, options.sequences, tile)
        of_keys = 4 * width * _rows(k, options.sequences, {192: 96, 256: 80}.get(width, 128))
        return [sums, sums, sums * width, *[of_keys] * (2 if group > 1 else 0)]
    sums, heads = 4 * _rows(q, options.sequences, 128), (options.sequences or len(q)) * q.shape[-2]
    copies = math.ceil(processors(q) / heads) if options.is_deterministic else 1
    # Each head of a group gets gradients of the keys and the values to itself, which are then summed.
    return [sums, sums * width * copies, *[k.nbytes * group] * (2 if group > 1 else 0)]


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None = None, pages: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output and each query's log-sum-exp."""
    q, k, v = with_whole_rows(q), with_whole_rows(k), with_whole_rows(v)
    if out is None and options.version == 2:
        out = torch.empty_like(q)
    elif out is None:
        out = q.new_empty(
            (*q.shape[:-1], v.shape[-1]), dtype=q.dtype if q.dtype in HALVES else torch.bfloat16
        )
    is_padded = options.sequences and options.longest
    *batch, length = (options.sequences, options.longest) if is_padded else q.shape[:-2]
    sums = floats(q, *batch, q.shape[-2], length)
    keys = k.shape[-3] * (1 if pages is None else pages.shape[1])
    _forward([q, k, v], [out, sums], keys, options.version, options.splits)
    return out, sums


def backward(gradient: Tensor, saved: Any, into: Any, options: Options) -> None:
    """`saved` is q, k, v and what `forward` returned."""
    q, k, v, out, sums = saved
    reads = [with_whole_rows(it) for it in (gradient, q, k, v)]
    _backward(
        [*reads[1:], reads[0], out, sums], into, *[int(it) if type(it) is bool else it for it in options]
    )


def _unpack(packed: Any) -> list[Tensor]:
    """q, k and v, of which the last tensor holds as many as are missing."""
    return list(packed) if len(packed) == 3 else [*packed[:-1], *packed[-1].unbind(-3)]


def _pad(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % 8
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Any, third: Any, options: Options) -> Any:
        packed = [it for it in (first, second, third) if it is not None]
        q, k, v = [_pad(it) for it in _unpack(packed)]
        out, sums = forward(q, k, v, options)
        ctx.save_for_backward(q, k, v, out, sums)
        ctx.options, ctx.widths = options, [it.shape[-1] for it in packed]
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(bool(options.weights or options.longest))
        return _cut(out, ctx.widths[-1]), sums, q.new_empty(options.weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _sums: Any, _weights: Any) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.widths)
        into = [torch.empty_like(it) for it in saved[: 3 if count == 3 else count - 1]]
        if count < 3:
            k = saved[1]
            into.append(k.new_empty((*k.shape[:-2], 4 - count, *k.shape[-2:])))
        backward(_pad(gradient), saved, into, ctx.options)
        return *[_cut(it, width) for it, width in zip(into, ctx.widths)], *[None] * (4 - count)


def _cut(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else tensor[..., :width]


def attend(options: Options, first: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Any:
    """As `forward`, with the weights too, and a gradient. It takes `qkv`, or `q, kv`, or `q, k, v`."""
    return _Attention.apply(first, second, third, options)
