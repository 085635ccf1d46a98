"""Runs an operator's CUDA host code, then gives its outputs their values from the CPU kernel."""

from __future__ import annotations

import cmath
from typing import Any

import torch
from torch import Tensor

from ..learning import pace
from . import guesses, limits, memory, postponed
from .memory import GUESSED, REAL
from .operators import Call

# How a CPU kernel says that it is missing, lacks a type, or dislikes a guessed value.
_CPU_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError)
_LONG_LIST = 8

# The bytes of the values that have been computed since the follower last asked.
computed_bytes = 0


def settled(call: Call) -> Call:
    """Readies a call's tensors for a look at their values."""
    is_total = guesses.is_positive(call.operator.name) and not call.overwrites and _is_out_of_reach(call)
    if not (is_total or _covers_a_model(call)):
        memory.settle(call.reads + call.overwrites)
    return call


def run(call: Call) -> Any:
    operator = call.operator
    if _is_out_of_reach(call):
        return guesses.fill(call, call.launch(), GUESSED)
    trust = max(map(memory.trust, call.reads), default=REAL)
    cheap = not operator.needs_global_generator and _are_cheap(call, call.reads, trust)
    # The host code may call other operators on its target, so the old values are set aside first.
    targets = _copies(call.updates) if cheap and call.updates else {}
    generator = _generator(call) if operator.is_random else None
    result = call.launch()

    written = call.written(result)
    cheap = cheap and _are_cheap(call, written, trust) and all(map(memory.claim, written))
    if operator.name in guesses.CHOICES and not (cheap and trust == REAL) and guesses.choose(call, written):
        return result
    if cheap:
        if (written and not any(map(Tensor.numel, written))) or postponed.extend(call, result):
            return result
        try:
            with memory.cpu_only():
                result = _compute(call, result, trust, targets, generator)
        except _CPU_REFUSALS:
            return guesses.fill(call, result, trust)
        if trust != REAL and operator.name in guesses.ORDERS:
            guesses.note_threshold(call, result)
        elif trust != REAL and pace.steps and written:
            guesses.improve(call, written)
        return result
    return guesses.fill(call, result, trust)


def _is_out_of_reach(call: Call) -> bool:
    """Whether the first input, or any of a long list, is too large for a look at the others."""
    if not call.reads or call.operator.name in guesses.CHOICES:
        return False
    if _covers_a_model(call):
        return True
    first = call.reads[0]
    return first.numel() > limits.SMALL and first.is_floating_point() and memory.trust(first) != REAL


def _covers_a_model(call: Call) -> bool:
    is_long = len(call.reads) > _LONG_LIST and call.operator.is_costly
    return is_long and any(tensor.numel() > limits.SMALL for tensor in call.reads)


def _are_cheap(call: Call, tensors: list[Tensor], trust: int) -> bool:
    operator = call.operator
    if operator.is_costly:
        # A guessed matrix is likely to be singular, which the job would be told of.
        if trust != REAL and operator.name.lstrip("_").startswith(("linalg", "cholesky")):
            return False
        return all(tensor.numel() <= limits.SMALL for tensor in tensors)
    for tensor in tensors:
        if not limits.is_cheap(tensor, trust == REAL, operator.is_random):
            return False
    return not (tensors is call.reads and any(map(limits.is_bulk_upload, tensors)))


def _copies(tensors: list[Tensor]) -> dict[int, Tensor]:
    with memory.cpu_only():
        return {id(tensor): memory.view(tensor).clone() for tensor in tensors}


def _generator(call: Call) -> torch.Generator:
    """A private generator that follows the CUDA one, so a checkpoint's second pass draws the same."""
    source = call.argument("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
    try:
        position = source.get_offset()
    except RuntimeError:  # A CUDA graph is being captured.
        position = 0
    return torch.Generator("cpu").manual_seed(position)


def _compute(call: Call, result: Any, trust: int, targets: dict[int, Tensor], generator: Any) -> Any:
    global computed_bytes
    for tensor in call.overwrites:
        # A CPU kernel may resize its target, so it never gets device memory to write to.
        if id(tensor) not in targets:
            is_read = any(tensor is other for other in call.reads)
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            targets[id(tensor)] = blank.copy_(memory.view(tensor)) if is_read else blank

    def stand_in(tensor: Tensor) -> Tensor:
        return targets[id(tensor)] if id(tensor) in targets else memory.view(tensor)

    answer = call.on_cpu(stand_in, generator)
    fresh = call.fresh(result)
    pairs = [(tensor, targets[id(tensor)]) for tensor in call.updates + call.overwrites]
    for place, (tensor, value) in enumerate([*pairs, *zip(fresh, call.fresh(answer))]):
        if not isinstance(tensor, Tensor):
            continue
        if value is None or value.shape != tensor.shape:  # The devices save different things for backward.
            memory.zero(tensor)
            memory.set_trust(tensor, GUESSED)
            continue
        if trust != REAL and value.is_floating_point() and tensor.is_cuda:
            value = _finite(value, call)
        memory.view(tensor).copy_(value)
        computed_bytes += value.nbytes
        guesses.record(call, tensor, trust, is_fresh=place >= len(pairs))
    return answer if call.operator.name == "equal" else result


def _finite(value: Tensor, call: Call) -> Tensor:
    """A guess never becomes NaN, and is infinite only where the job brought infinities, as masks do."""
    if cmath.isfinite(value.sum().item()):
        return value
    inputs = [memory.view(tensor) for tensor in call.reads]
    numbers = [arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, float)]
    masks = any(map(cmath.isinf, numbers)) or any(tensor.isinf().any() for tensor in inputs)
    if masks and "norm" not in call.operator.name and "loss" not in call.operator.name:
        return value.masked_fill(value.isnan(), 0)
    return value.nan_to_num(0, 0, 0)
