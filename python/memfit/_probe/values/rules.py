"""Operators that need more than `compute.run`: above all, those whose output size depends on values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import events
from ..core import channel, crash, users_code
from . import guesses, limits, memory, postponed, reads, samples, storages
from .compute import run
from .memory import ALL_SET, GUESSED, REAL, UNDECIDED
from .operators import Call, tensors_in

# Suppression takes quadratic time.
_MAX_BOXES = 20_000

_reported: set[bool] = set()


def _report_guessed_size(call: Call, is_largest: bool = False) -> None:
    """A size that is the largest there can be hides no need."""
    # Printing a tensor selects its finite elements.
    callers = (frame.f_code.co_filename for frame in users_code.frames(users_code.PLUMBING))
    if is_largest not in _reported and not any(file.endswith("torch/_tensor_str.py") for file in callers):
        _reported.add(is_largest)
        name = call.operator.name if call.operator.name not in ("_local_scalar_dense", "copy_") else "a count"
        if is_largest:
            channel.caveat("kept-everything", operator=name, place=users_code.current_place())
        else:
            channel.caveat("data-dependent-size", operator=name, place=users_code.current_place())


def _note_count_read(call: Call, source: Tensor) -> None:
    """A model that reads a guessed whole number, such as an expert's load, sizes something by it."""
    if events.in_model() and source.dtype in (torch.int64, torch.int32) and memory.trust(source) != REAL:
        _report_guessed_size(call)


def _store(tensor: Tensor, value: Tensor | None, trust: int) -> None:
    """Gives a device tensor its value, or zeros if there is none or host RAM cannot be spared."""
    if value is not None and memory.claim(tensor):
        with memory.cpu_only():
            memory.view(tensor).copy_(value)
        memory.set_trust(tensor, min(trust, GUESSED))
    else:
        memory.zero(tensor)
        memory.set_trust(tensor, GUESSED)


def _widen(mask: Tensor) -> bool:
    """Sets all of an undecided mask that selects nothing. It stays so, to keep later uses in step."""
    if memory.trust(mask) != UNDECIDED or samples.count_set(mask) is not None:
        return False
    with memory.cpu_only():
        is_empty = mask.numel() > limits.INTEGERS or not _has_any(memory.view(mask))
    if is_empty:
        guesses.set_mask(mask, True)
    return is_empty


def _has_any(values: Tensor) -> bool:
    # On a CPU, `any` is many times slower.
    return bool(values.view(torch.uint8).amax() if values.dtype == torch.bool else values.any())


def _nonzero(call: Call) -> Tensor:
    # The CUDA host code would read its count from memory that no kernel wrote.
    source, out = call.args[0], call.argument("out")
    is_widened = _widen(source)
    trust = memory.trust(source)
    count, value, estimate = source.numel(), None, samples.count_set(source)
    is_whole = False
    if estimate is not None:
        count = estimate
    elif is_widened and trust != ALL_SET and count > limits.SMALL:
        is_whole = True
    elif trust != ALL_SET and (
        trust == REAL or limits.is_cheap(source, real=False) or source.dtype == torch.bool
    ):
        with memory.cpu_only():
            found = int(memory.view(source).count_nonzero())
            if found or trust == REAL or not limits.is_float(source):
                count = found
                is_whole = limits.SMALL < count == source.numel() <= limits.INTEGERS
                if count <= limits.INTEGERS and not is_whole:
                    value = memory.view(source).nonzero()
    if trust != REAL:
        _report_guessed_size(call, is_largest=count == source.numel())
    scratch = source.contiguous()
    if out is None:
        out = source.new_empty(0, dtype=torch.long)
    if out.shape != (count, source.dim()):
        out.resize_(source.dim(), count).t_()
    del scratch
    if is_whole and memory.claim(out):
        write = functools.partial(_write_every_index, source.shape)
        if trust == REAL:
            with memory.cpu_only():
                write(memory.view(out))
        else:
            postponed.store(out, write)
        memory.set_trust(out, min(trust, GUESSED))
    else:
        _store(out, value, trust)
    return out  # type: ignore[no-any-return]


def _write_every_index(shape: torch.Size, target: Tensor) -> None:
    """`nonzero` of a widened mask, such as a detector's millions of scores, with no search or copy."""
    axes = torch.meshgrid([torch.arange(size) for size in shape], indexing="ij")
    for column, axis in zip(target.unbind(1), axes):
        column.view(shape).copy_(axis)


def _unique(call: Call) -> Any:
    # As for nonzero, the host code cannot run. Its buffers are allocated here in its stead.
    source, dim = call.args[0], call.argument("dim")
    trust = memory.trust(source)
    if trust != REAL:
        _report_guessed_size(call)
    length = source.numel() if dim is None else source.shape[dim]
    is_cheap = limits.is_cheap(source, trust == REAL)
    # Guessed floats count as all different. Integers are labels, of which there are few.
    distinct = limits.is_float(source) and (trust != REAL or not is_cheap)

    def stand_in(tensor: Tensor) -> Tensor:
        whole = memory.view(tensor)
        return whole if is_cheap else whole[(slice(1),) * tensor.dim()]

    with memory.cpu_only():
        values: list[Any] = list(call.on_cpu(stand_in))
    shapes = [value.shape for value in values]
    if distinct or not is_cheap:
        kept = length if distinct or dim is not None else 1
        shapes[0] = (kept,) if dim is None else source.shape
        if values[1].numel():
            shapes[1] = source.shape if dim is None else (length,)
        if len(values) == 3 and values[2].numel():
            shapes[2] = (kept,)
        values = [None] * len(values)

    scratch = [] if "consecutive" in call.operator.name else [source.new_empty(source.shape)]
    if scratch and math.prod(shapes[1]):
        scratch += [source.new_empty(length, dtype=torch.long) for _ in range(2)]
    outputs = []
    for place, (shape, value) in enumerate(zip(shapes, values)):
        # The kernels allocate for the worst case, and then shrink the tensor but not its storage.
        room = (length if place else source.numel()) if math.prod(shape) else 0
        outputs.append(source.new_empty(room, dtype=torch.long if place else source.dtype).resize_(shape))
        _store(outputs[-1], value, trust)
    return tuple(outputs)


def _mode(call: Call) -> tuple[Tensor, Tensor]:
    # For long rows, the host code sizes its buffers by what kernels found.
    source = call.args[0]
    trust = memory.trust(source)
    values: Any = (None, None)
    shape = list(source.shape)
    if shape:
        dim = call.argument("dim") % len(shape)
        shape[dim : dim + 1] = [1] if call.argument("keepdim") else []
    if limits.is_cheap(source, trust == REAL):
        with memory.cpu_only():
            values = call.on_cpu(memory.view)
    outputs = source.new_empty(shape), source.new_empty(shape, dtype=torch.long)
    for output, value in zip(outputs, values):
        _store(output, value, trust)
    return outputs


def _nms(call: Call) -> Tensor:
    boxes, scores = call.reads
    trust = max(memory.trust(boxes), memory.trust(scores))
    call.launch()  # For its sorted copies and its quadratic mask.
    with memory.cpu_only():
        kept = torch.arange(len(boxes))
        if trust == REAL and len(boxes) <= _MAX_BOXES:
            kept = call.on_cpu(lambda tensor: memory.view(tensor).double())
        elif len(boxes):
            trust = GUESSED
            _report_guessed_size(call, is_largest=True)
    out = boxes.new_empty(len(kept), dtype=torch.long)
    _store(out, kept, trust)
    return out


def _counted(call: Call) -> Any:
    """bincount and repeat_interleave size their outputs through operators that get values."""
    trust = memory.trust(call.args[0])
    result = run(call)
    stated = call.argument("output_size") or call.argument("minlength")
    if trust != REAL and len(result) != stated:
        _report_guessed_size(call)
    return result


def _sum(call: Call) -> Any:
    # `if mask.sum():` guards the code that uses the mask.
    if call.args[0].dtype == torch.bool:
        _widen(call.args[0])
    return run(call)


def _all_or_any(call: Call) -> Any:
    # Attention's softmax looks for rows that are all masked. A guessed mask is the same everywhere,
    # which is much quicker to find than these reductions are on a CPU.
    mask = call.args[0]
    if call.overwrites or mask.dtype != torch.bool or not limits.UPLOAD < mask.numel() <= limits.INTEGERS:
        return run(call)
    with memory.cpu_only():
        least, most = map(bool, memory.view(mask).view(torch.uint8).aminmax())
    if least != most:
        return run(call)
    trust, result = memory.trust(mask), call.launch()
    guesses.record(call, result, trust, is_fresh=True)
    guesses.set_mask(result, most)
    return result


def _fill(call: Call) -> Any:
    target, value = call.args[0], call.argument("value")
    if isinstance(value, Tensor) or value:
        return run(call)
    result = call.launch()
    guesses.record(call, target, REAL if memory.zero(target) else GUESSED, is_fresh=False)
    return result


def _copy(call: Call) -> Any:
    # Each step uploads its labels. They need no stand-in for the target, as they cannot resize it.
    target, source = call.args[:2]
    if target.is_cpu:
        _note_count_read(call, source)
        if isinstance(source, Tensor) and reads.is_real(source):
            reads.note_download()
        elif isinstance(source, Tensor) and source.is_cuda:
            crash.note_guess()
    is_upload = isinstance(source, Tensor) and source.is_cpu and target.is_cuda
    if not (is_upload and 0 < target.numel() <= limits.SMALL and source.dtype is target.dtype):
        return run(call)
    result = call.launch()
    with memory.cpu_only():
        memory.view(target).copy_(source)
    memory.merge_trust(target, REAL)
    return result


def _scale(call: Call) -> Any:
    # An optimizer's first step scales its new state. That stays zero without a page being touched.
    if len(call.reads) == 1 and memory.trust(call.args[0]) == REAL and memory.is_untouched(call.args[0]):
        memory.set_trust(call.args[0], GUESSED)
        return call.launch()
    return run(call)


def _isin(call: Call) -> Any:
    element, candidates = call.args[:2]
    if isinstance(element, Tensor):
        return run(call)
    # The host code would make this tensor too, but of a special kind that cannot be handed to Python.
    on_device = candidates.new_full((), element, dtype=torch.result_type(candidates, element))
    return torch.isin(on_device, candidates, **call.kwargs)


def _unscale(call: Call) -> None:
    # GradScaler skips the step, and so the optimizer's state, after an overflow. None is ever found.
    call.launch()
    for gradient in tensors_in(call.args[0]):
        _store(gradient, None, GUESSED)


def _largest(call: Call) -> Any:
    result = run(call)
    outputs = tensors_in(result)
    guesses.give_a_range(call.reads[0], outputs[-1 if call.operator.name == "aminmax" else 0])
    return result


def _item(call: Call) -> Any:
    if storages.debts:
        memory.catch_up(call.args[0])
    _note_count_read(call, call.args[0])
    value = call.launch()
    # Kernels from outside PyTorch, such as Triton's, leave old bytes in their outputs.
    is_junk = isinstance(value, float) and math.isnan(value) and memory.trust(call.args[0]) != REAL
    return 0.0 if is_junk else value


RULES: dict[str, Callable[[Call], Any]] = {
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_assert_async": Call.launch,
    "_local_scalar_dense": _item,
    "_unique": _unique,
    "_unique2": _unique,
    "all": _all_or_any,
    "amax": _largest,
    "aminmax": _largest,
    "any": _all_or_any,
    "bincount": _counted,
    "copy_": _copy,
    "fill_": _fill,
    "isin": _isin,
    "max": _largest,
    "mode": _mode,
    "mul_": _scale,
    "nms": _nms,
    "nonzero": _nonzero,
    "repeat_interleave": _counted,
    "sum": _sum,
    "unique_consecutive": _unique,
    "unique_dim": _unique,
    "unique_dim_consecutive": _unique,
    "zero_": _fill,
}
