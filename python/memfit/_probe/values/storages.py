"""Tells a storage that has been given values from a later one at the same address.

A weak reference keeps a storage's header, and so its identity, but not its memory. PyTorch hands one
out only through a storage object, which would raise the use count for good, so it is taken by hand.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_C: Any = torch._C
_Storage: Any = torch.UntypedStorage
# In a `c10::intrusive_ptr_target`, after the table of methods and the strong count.
_WEAK_COUNT_OFFSET = 12
_FIRST_SWEEP = 1024


class Layout(NamedTuple):
    start: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class Debt(NamedTuple):
    """Values that a storage is yet to be given. Until then it has zeros in their place."""

    address: int
    layout: Layout
    write: Callable[[Tensor], object]
    steps: int


debts: dict[int, Debt] = {}
marked: set[int] = set()
_turn = threading.Lock()
_next_sweep = _FIRST_SWEEP


def _weak_count(header: int) -> ctypes.c_uint32:
    return ctypes.c_uint32.from_address(header + _WEAK_COUNT_OFFSET)


@functools.cache
def can_mark() -> bool:
    """Whether this PyTorch keeps the weak count where it is looked for."""
    storage = _Storage(0, device="cpu")
    count = _weak_count(storage._cdata)
    before, reference = count.value, storage._weak_ref()
    rise = count.value - before
    _Storage._free_weak_ref(reference)
    return rise == 1 and reference == storage._cdata and hasattr(_C, "_storage_address")


def mark(tensor: Tensor) -> None:
    if can_mark() and (header := _C._storage_address(tensor)) not in marked:
        _weak_count(header).value += 1
        marked.add(header)
        if len(marked) > _next_sweep:
            _sweep()


def is_marked(tensor: Tensor) -> bool:
    return _C._storage_address(tensor) in marked


def owe(tensor: Tensor, values: Debt) -> None:
    mark(tensor)
    debts[_C._storage_address(tensor)] = values


def debt(tensor: Tensor) -> Debt | None:
    return debts.get(_C._storage_address(tensor))


def take_debt(tensor: Tensor) -> Debt | None:
    return debts.pop(_C._storage_address(tensor), None)


def _sweep() -> None:
    global _next_sweep
    if _turn.acquire(blocking=False):
        try:
            for header in list(filter(_Storage._expired, list(marked))):
                marked.remove(header)
                debts.pop(header, None)
                _Storage._free_weak_ref(header)
            _next_sweep = _FIRST_SWEEP + 2 * len(marked)
        finally:
            _turn.release()
