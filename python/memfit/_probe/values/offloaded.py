"""Skips the CPU's arithmetic on offloaded weights and state, which would take their whole size in RAM.

It is all computed from guesses. The tensors are still made, so the host's figure has them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .. import events
from .initialisers import drop_pages
from .operators import Operator

_LARGE_BYTES = 1 << 20

# For all threads, since the backward pass has its own.
depth = 0
_is_updating = False
on_depth: Callable[[], None] = type(None)


def left_untouched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _deepen(1)
    try:
        return function(*args, **kwargs)
    finally:
        _deepen(-1)


def _deepen(change: int) -> None:
    global depth
    depth += change
    on_depth()


class Updates(events.Listener):
    """Any optimizer's update, as that of FSDP's offloaded shards. A closure is the job's own code."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        _set_updating(not has_closure)

    def after_step(self, optimizer: Optimizer, is_new_step: bool) -> None:
        _set_updating(False)


def _set_updating(is_on: bool) -> None:
    global _is_updating
    _deepen(is_on - _is_updating)
    _is_updating = is_on


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.nbytes > _LARGE_BYTES


def may_skip(operator: Operator) -> bool:
    """Others, such as those over lists, are mostly made of these."""
    return bool(operator.simple_places) or operator.name in ("copy_", "fill_", "zero_")


def launch(operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For an operator on the CPU."""
    large = [arg for arg in args if _is_large(arg) and not _holds_indices(arg)]
    if not large or any(map(_holds_indices, args)):
        return operator.launch(keys, args, kwargs)
    if not operator.only_reads:
        if not _is_large(args[0]):
            return operator.launch(keys, args, kwargs)
        # What malloc left there could read as NaN.
        is_zero = args[0].is_contiguous() and (drop_pages(args[0]) or args[0].is_pinned())
        return args[0] if is_zero else operator.launch(keys, args, kwargs)
    name, _, overload = operator.full_name.removeprefix("aten::").partition(".")
    try:
        on_meta = tree_map_only(Tensor, lambda it: torch.empty_like(it, device="meta"), args)
        results = getattr(getattr(torch.ops.aten, name), overload or "default")(*on_meta, **kwargs)
    except (AttributeError, RuntimeError):  # Its result's size depends on values.
        return operator.launch(keys, args, kwargs)
    return tree_map_only(Tensor, lambda result: _guess(operator, result), results)


def _holds_indices(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and value.dim() > 0


def _guess(operator: Operator, shape: Tensor) -> Tensor:
    """A norm is 1, and nothing has overflowed."""
    result = torch.empty_like(shape, device="cpu")
    if _is_large(result):
        return result.zero_()
    return result.fill_(result.is_floating_point() or operator.name == "all")
