"""Short ways for the operators that come by most. Each gives what `compute.run` would, but for `gradient`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import guesses, limits, memory
from .compute import run, settled
from .memory import REAL
from .operators import Call, Operator
from .rules import RULES

Way = Callable[[Operator, Any, tuple[Any, ...], dict[str, Any]], Any]

# What the backward formulas of a loss are made of.
OF_GRADIENTS = {"add", "div", "mul", "neg", "sgn", "sigmoid_backward", "sub"}
_PLAIN = (Tensor, torch.nn.Parameter)


def way_for(operator: Operator) -> Way | None:
    if operator.name in ("copy_", "fill_"):
        return _copy if operator.name == "copy_" else _fill
    has_own_guess = operator.name in (*guesses.CHOICES, "equal") or guesses.is_positive(operator.name)
    # The rule of `mul_` is for real values only.
    has_rule = operator.name in RULES and operator.name != "mul_"
    return _plain if operator.simple_places and not (has_own_guess or has_rule) else None


def is_guessed_at_once(operator: Operator) -> bool:
    """Whether a large guess among its inputs is all that there is to know of its one result."""
    is_test = operator.name in ("eq", "ne", *guesses.ORDERS) or operator.name.startswith(
        ("is", "logical", "signbit")
    )
    is_norm = operator.name == "linalg_vector_norm" and operator.only_reads
    return (is_norm or way_for(operator) is _plain) and not (operator.returns_tuple or is_test)


def gradient(operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Nothing is sized by a guessed gradient, so none is computed, however small."""
    for place in operator.simple_places:
        if type(args[place]) in _PLAIN and memory.is_guessed_float(args[place]):
            result = operator.launch(keys, args, kwargs)
            memory.blank(result)
            return result
    return _long_way(operator, keys, args, kwargs)


def _long_way(operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return RULES.get(operator.name, run)(settled(Call(operator, keys, args, kwargs)))


def _is_large_guess(value: Any) -> bool:
    return type(value) in _PLAIN and value.numel() > limits.SMALL and memory.is_guessed_float(value)


def _plain(operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In most of a model's work some input is a large guessed float, so the result is just zeroed."""
    for place in operator.simple_places:
        tensor = args[place]
        if _is_large_guess(tensor):
            break
    else:
        if operator.name == "add_" and _is_counting(args, kwargs):
            # The host code would allocate nothing.
            ctypes.c_int64.from_address(args[0].data_ptr()).value += args[1]
            return args[0]
        return _long_way(operator, keys, args, kwargs)
    result = operator.launch(keys, args, kwargs)
    if operator.returns_tuple:
        for output in result:
            if output is not None:
                memory.blank(output)
    elif result is tensor:
        pass  # Updated in place, and as unknown as before.
    elif operator.fresh_results and result.dtype is not torch.bool:
        memory.blank(result)
    else:
        call = settled(Call(operator, keys, args, kwargs))
        guesses.fill(call, result, max(map(memory.trust, call.reads)))
    return result


def _copy(operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autocast casts each weight in each step."""
    target, source = args[:2]
    if _is_large_guess(source) and target.is_cuda and target.is_floating_point():
        result = operator.launch(keys, args, kwargs)
        memory.blank(target)
        return result
    return _long_way(operator, keys, args, kwargs)


def _fill(operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each backward pass begins with a one."""
    target, value = args[:2]
    if (
        target.dim()
        or target.dtype is not torch.float32
        or target._base is not None
        or type(value) not in (int, float)
    ):
        return _long_way(operator, keys, args, kwargs)
    result = operator.launch(keys, args, kwargs)
    ctypes.c_float.from_address(target.data_ptr()).value = value
    memory.merge_trust(target, REAL)
    return result


def _is_counting(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an `add_` is `count += 1`, which every batch normalisation does in every step."""
    count, step = args[:2]
    is_step = len(args) == 2 and not kwargs and type(step) is int
    return is_step and count.dtype is torch.int64 and not count.dim() and memory.trust(count) == REAL
