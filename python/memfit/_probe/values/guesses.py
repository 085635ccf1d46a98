"""Stand-in values for what is too large to compute, chosen so that scripts take their usual path."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import re
from typing import Any

import torch
from torch import Tensor

from .. import events
from ..learning import pace
from ..tensors import tensors_within
from . import limits, memory, postponed, samples
from .memory import ALL_SET, GUESSED, REAL, UNDECIDED
from .operators import Call, tensors_in

CHOICES = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial"}

# Scripts divide by these, take their logarithm, or check that probabilities add up.
_POSITIVE = re.compile(r"^(nan)?(sum|mean)$|^(var|std)|_norm$|loss(?!.*backward)")
_THRESHOLDS = {"gt", "ge"}
ORDERS = ("gt", "ge", "lt", "le")
_LOGICAL = {"all", "any", "copy_", "fill_"}
# Special tokens lie at both ends of a vocabulary. No small multiple of this is near a whole number,
# so a choice stays clear of them when beam search lays several vocabularies end to end.
_FIRST_CHOICE = 0.382
# More maxima than this are a model's scores, and no summary of a tensor.
_FEW = 64
_THRESHOLD = object()
# The fraction of a right prediction that earlier batches were owed.
_hits_owed = 0.0


def record(call: Call, tensor: Tensor, trust: int, is_fresh: bool) -> None:
    """Notes how far to trust `tensor`, which `call` has written from inputs of that trust."""
    if trust != REAL:
        if limits.is_float(tensor):
            trust = GUESSED
        elif tensor.dtype == torch.bool and tensor.numel() > 1 and _is_threshold(call):
            trust = UNDECIDED
    (memory.set_trust if is_fresh else memory.merge_trust)(tensor, min(trust, UNDECIDED))


def _is_threshold(call: Call) -> bool:
    if call.operator.name == "copy_":
        return call.reads[0].dtype != torch.bool
    return call.operator.name in _THRESHOLDS and limits.is_float(call.reads[0])


def fill(call: Call, result: Any, trust: int) -> Any:
    """Gives the outputs of `call` values without computing them. Targets updated in place keep theirs."""
    name = call.operator.name
    outputs = call.overwrites + tensors_in(call.fresh(result))
    written = call.updates + outputs
    is_elementwise = len(written) == 1 and (call.operator.is_pointwise or name == "copy_")
    sample = samples.take(call, written[0]) if is_elementwise else None
    if sample is None and len(written) == 1 and written[0].dtype == torch.bool and written[0].is_cuda:
        answer = _first_answer(call) if call.operator.is_pointwise or name in _LOGICAL else None
        if answer is not None:
            record(call, written[0], UNDECIDED if trust == REAL else trust, is_fresh=True)
            set_mask(written[0], answer)
            return result
    for tensor in outputs:
        memory.blank(tensor)
    memory.forget(call.updates)
    if name == "sum" and call.reads[0].dtype == torch.bool:
        count = call.reads[0].numel() if trust == ALL_SET else samples.count_set(call.reads[0]) or 0
        _fill_small(written[0], count // max(written[0].numel(), 1))
    elif is_positive(name):
        for tensor in outputs:
            _fill_small(tensor, pace.loss() if is_loss(name) and not tensor.dim() else 1)
    if sample is not None:
        samples.keep(written[0], sample)
    if name == "equal":
        return call.args[0].shape == call.args[1].shape
    return result


@functools.cache
def is_loss(name: str) -> bool:
    """Its guess falls as the job learns."""
    return is_positive(name) and ("loss" in name or name == "mean")


def improve(call: Call, written: list[Tensor]) -> None:
    """Has a computed guess change as the job learns: a loss falls, and more predictions are right."""
    name, first = call.operator.name, written[0]
    if is_loss(name) and not first.dim() and first.is_floating_point():
        with memory.cpu_only():
            values = memory.view(call.reads[0])
            is_score = bool(
                name == "mean"
                and values.numel() <= limits.SMALL
                and values.any()
                and values.eq(values != 0).all()
            )
        if not is_score:
            _fill_small(first, pace.loss())
    elif name == "eq" and _compares_with_labels(call):
        global _hits_owed
        hits, _hits_owed = divmod(_hits_owed + first.numel() * pace.share_right(), 1)
        # Of each sample's several candidates, as `topk` gives, only the first can be right.
        rows = (
            len(first) if first.dim() == 2 and 0 in (*call.reads[0].stride(), *call.reads[1].stride()) else 1
        )
        with memory.cpu_only():
            are_right = torch.arange(first.numel(), device="cpu") < int(hits) // rows
            memory.view(first).copy_(are_right.view(first.shape))


def _compares_with_labels(call: Call) -> bool:
    if len(call.reads) != 2 or call.reads[0].shape != call.reads[1].shape or not call.reads[0].dim():
        return False
    return memory.REAL in map(memory.trust, call.reads) and not events.in_model() and not call.overwrites


def doubt(output: Any) -> None:
    """A tiny model's results are computed, but with weights that do not learn as they would."""
    for tensor in tensors_within(output) if pace.steps else ():
        is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if (
            is_dense
            and tensor.is_cuda
            and tensor.is_floating_point()
            and tensor.numel()
            and memory.trust(tensor) == REAL
        ):
            memory.set_trust(tensor, GUESSED)


def give_a_range(source: Tensor, largest: Tensor) -> None:
    """Guesses are all 0, but scripts divide by their range, so their maximum is 1."""
    is_summary = 0 < largest.numel() <= _FEW and largest.numel() < source.numel()
    if is_summary and source.is_floating_point() and memory.trust(largest) != REAL:
        with memory.cpu_only():
            is_flat = source.numel() > limits.SMALL or not memory.view(source).any()
        if is_flat:
            _fill_small(largest, 1)


def note_threshold(call: Call, result: Tensor) -> None:
    """Of one guessed number against a real one."""
    trusts = [memory.trust(tensor) for tensor in call.reads]
    numbers = [arg for arg in call.args if isinstance(arg, float)]
    if result.numel() == 1 and len(trusts) - trusts.count(REAL) == 1 and all(map(math.isfinite, numbers)):
        memory.notes[memory.address(result)] = _THRESHOLD


def is_undecided(answer: Tensor) -> bool:
    """Whether a test's answer rests on a guess against a threshold, which a run that learns may pass."""
    return memory.trust(answer) == UNDECIDED or memory.notes.get(memory.address(answer)) is _THRESHOLD


@functools.cache
def is_positive(name: str) -> bool:
    return bool(_POSITIVE.search(name)) and not name.endswith(("batch_norm", "layer_norm", "group_norm"))


def fill_with_ones(tensor: Tensor) -> None:
    if tensor.numel() == 1 and tensor.dtype is torch.float32:
        ctypes.c_float.from_address(tensor.data_ptr()).value = 1
        memory.set_trust(tensor, GUESSED)
    else:
        memory.blank(tensor)
        _fill_small(tensor, 1)


def _fill_small(tensor: Tensor, value: float) -> None:
    if tensor.numel() <= limits.SMALL:
        with memory.cpu_only():
            memory.view(tensor).fill_(value)
        memory.set_trust(tensor, GUESSED)


def _first_answer(call: Call) -> bool | None:
    """A test's answer for the first element. It stands for all, so `isfinite(x).all()` holds."""

    def first(tensor: Tensor) -> Tensor:
        shape = (1,) * tensor.dim()
        sample = memory.view(tensor)[(slice(1),) * tensor.dim()].clone().reshape(shape)
        if memory.trust(tensor) == ALL_SET:
            sample.fill_(True)
        return sample

    with memory.cpu_only(), contextlib.suppress(RuntimeError):
        return bool(call.on_cpu(first))
    return None


def set_mask(mask: Tensor, value: bool) -> None:
    if value and mask.numel() <= limits.INTEGERS and memory.claim(mask):
        with memory.cpu_only():
            memory.view(mask).fill_(1)
        return
    memory.zero(mask)
    if value:
        memory.set_trust(mask, ALL_SET)


def choose(call: Call, outputs: list[Tensor]) -> bool:
    """Answers argmax, topk and their kin for guessed scores. False if `call` picks no indices.

    Ties go to a different index in each row, so tokens spread evenly over a mixture's experts.
    """
    scores, indices = call.reads[0], outputs[-1]
    if "dim" not in call.operator.parameters and call.operator.name != "multinomial":
        return False
    if not (limits.is_float(scores) and scores.dim() and 0 < indices.numel() <= limits.INTEGERS):
        return False
    is_small = scores.numel() <= limits.SMALL
    if (is_small and call.operator.name == "sort") or not memory.claim(indices):
        return False
    dim = -1 if call.operator.name == "multinomial" else call.argument("dim")
    width, rank = scores.numel() if dim is None else scores.shape[dim], scores.dim()
    rows = scores.numel() // width
    count, first = indices.numel() // rows, int(width * _FIRST_CHOICE)

    def take_turns(target: Tensor) -> None:
        if count == width:  # A detector sorts millions of scores, and a remainder is slow.
            chosen = torch.arange(width, dtype=torch.int32).roll(-first).expand(rows, width)
        else:
            chosen = torch.arange(first, first + rows * count).remainder_(width)
        _store_rows(target, chosen, dim, rank)

    if is_small:
        with memory.cpu_only():
            table = memory.view(scores).reshape(-1) if dim is None else memory.view(scores)
            turns = torch.arange(rows).unsqueeze(1) * count
            table = table.movedim(dim or 0, -1).reshape(rows, width)
            # In long strides, or a masked stretch would hand the choice to the index at its edge.
            stride = next(step for step in itertools.count(width // 7 + 1) if math.gcd(step, width) == 1)
            order = (first + (turns + torch.arange(width)) * stride) % width
            ranks = table.gather(1, order).argsort(dim=1, descending=_wants_largest(call), stable=True)
            chosen = order.gather(1, ranks[:, torch.arange(count) % width])
            if len(outputs) == 2:
                _store_rows(memory.view(outputs[0]), table.gather(1, chosen), dim, rank)
            _store_rows(memory.view(indices), chosen, dim, rank)
    else:
        if len(outputs) == 2:
            memory.zero(outputs[0])
        postponed.store(indices, take_turns)
    for tensor in outputs:
        memory.set_trust(tensor, GUESSED)
    return True


def _wants_largest(call: Call) -> bool:
    return call.operator.name not in ("min", "argmin") and call.argument("largest") is not False


def _store_rows(target: Tensor, rows: Tensor, dim: int | None, rank: int) -> None:
    if dim is not None and target.dim() == rank:
        target = target.movedim(dim, -1)
    target.copy_(rows.reshape(target.shape))
