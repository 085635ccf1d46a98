"""Tells the native digest how to read each type, and which names the job's code mentions."""

from __future__ import annotations

import ast
import collections
import dis
import enum
import functools
import numbers
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from ..core import native, source
from ..core.users_code import OWN, PLUMBING, USER, is_users, origin

# What Python and PyTorch look up by themselves.
_IMPLICIT = """__call__ __getattr__ __getattribute__ __getitem__ __getitems__ __iter__ __len__
forward training _parameters _buffers _modules _forward_hooks _forward_pre_hooks _backward_hooks
_backward_pre_hooks""".split()  # noqa: SIM905
_HASHED = (str, bytes, numbers.Number, enum.Enum, range, frozenset, torch.dtype, torch.device)
# PyTorch's other objects, such as a sharded model's state, keep counts that steer no allocation.
_WATCHED_OF_TORCH = (Module, torch.utils.data.Dataset, torch.optim.Optimizer, dict)
_MOST_VALUES = 4096
# Among the names, it says that the job's code works some out, so that any plain field may be read.
_ANY_NAME = "*any*"


class Reach:
    def __init__(self, most_items: int) -> None:
        self._names = set(_IMPLICIT)
        self._classes: list[type] = []
        self._globals: dict[types.CodeType, list[str]] = {}
        self.digest: Callable[[Any, Any], tuple[Any, list[torch.Tensor], int]] = (
            native.module().Reach(self._names, self._reader, most_items).digest
        )

    def _reader(self, kind: type) -> Any:
        if issubclass(kind, torch.Tensor):
            return "tensor"
        if issubclass(kind, _HASHED) and kind.__hash__ is not None:
            return "hash"
        for known, parts in (*_PARTS, (types.FunctionType, self._of_function), (_SPACES, self._of_space)):
            if issubclass(kind, known):
                return False, parts
        if kind.__module__.startswith("numpy"):
            return False, _of_numpy
        is_torchs = kind.__module__.startswith("torch.") and not issubclass(kind, _WATCHED_OF_TORCH)
        if is_torchs or kind in (dict, list, collections.OrderedDict, collections.defaultdict):
            return False, None
        self._classes += [base for base in kind.__mro__ if base not in (Module, object, *self._classes)]
        self._learn_methods()
        own = tuple(filter(is_users, kind.__mro__))
        slots = [
            it
            for base in kind.__mro__
            for it in vars(base).items()
            if type(it[1]) is types.MemberDescriptorType
        ]
        if issubclass(kind, Module) and not (own or slots):
            return True, None

        def further(value: Any) -> tuple[Any, ...]:
            fields = getattr(value, "__dict__", {}).values() if _ANY_NAME in self._names else ()
            named = [_slot(slot, value) for name, slot in slots if name in self._names and name != "__dict__"]
            return *own, *named, *[it for it in fields if isinstance(it, (int, float, str))]

        return True, further

    def _of_space(self, space: type | types.ModuleType) -> tuple[Any, ...]:
        fields = vars(space) if is_users(space) else {}
        return id(space), *(value for name, value in fields.items() if name in self._names)

    def _of_function(self, function: types.FunctionType) -> tuple[Any, ...]:
        code = function.__code__
        if code not in self._globals:
            self._learn(function)
            self._learn_methods()
        cells = [_slot(types.CellType.cell_contents, cell) for cell in function.__closure__ or ()]
        if origin(code.co_filename) in (PLUMBING, OWN):
            return id(code), *(
                it for it in cells if isinstance(it, (Module, types.FunctionType, types.MethodType))
            )
        return id(code), function.__defaults__, *cells, *map(function.__globals__.get, self._globals[code])

    def _learn_methods(self) -> None:
        """A method that is named may be called, and then reads what it names in turn."""
        count = 0
        while count != len(self._names):
            count = len(self._names)
            for fields in map(vars, self._classes):
                for name in self._names.intersection(fields):
                    self._learn(fields[name])

    def _learn(self, function: Any) -> None:
        for inner in ("fget", "__func__", "func"):
            function = getattr(function, inner) if inner in dir(type(function)) else function
        if type(function) is not types.FunctionType:
            return
        if function.__code__ not in self._globals:
            codes, whose = list(_nested(function.__code__)), origin(function.__code__.co_filename)
            used = {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}
            self._names.update(used if whose != OWN else ())
            steps = (step for code in codes if whose == USER for step in dis.get_instructions(code))
            self._globals[function.__code__] = sorted(
                {it.argval for it in steps if it.opname == "LOAD_GLOBAL"}
            )
            if whose == USER and _computes_names(function.__code__):
                self._names.add(_ANY_NAME)
            for name in used if whose not in (PLUMBING, OWN) else ():
                self._learn(function.__globals__.get(name))
        self._learn(vars(function).get("__wrapped__"))


def _computes_names(code: types.CodeType) -> bool:
    lines = {line for _, line in dis.findlinestarts(code) if line} if "getattr" in code.co_names else ()
    calls = (it for line in lines for it in source.around(code.co_filename, line) if isinstance(it, ast.Call))
    names = (it.args[1] for it in calls if ast.unparse(it.func) == "getattr" and len(it.args) > 1)
    return "vars" in code.co_names or not all(isinstance(name, ast.Constant) for name in names)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, types.CodeType) else ()


def _slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):  # It is empty.
        return None


def _of_numpy(value: Any) -> Any:
    """Nothing tells when an array is read, so a small one counts with its values."""
    if hasattr(value, "tobytes"):
        return value.shape, value.dtype.num, value.tobytes() if value.size <= _MOST_VALUES else None
    generator = getattr(value, "bit_generator", None) or getattr(value, "_bit_generator", None)
    return generator and generator.state


_SPACES = (type, types.ModuleType)
_PARTS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (types.MethodType, lambda method: (method.__func__, method.__self__)),
    (functools.partial, lambda partial: (partial.func, partial.args, partial.keywords)),
    (property, lambda it: it.fget),
    ((staticmethod, classmethod), lambda it: it.__func__),
    (
        collections.deque,
        lambda queue: tuple(queue) if len(queue) <= _MOST_VALUES else (len(queue), queue[-1]),
    ),
    (set, lambda items: frozenset(items) if len(items) <= _MOST_VALUES else len(items)),
    (random.Random, lambda it: hash(random.Random.getstate(it))),
    (torch.Generator, lambda it: it.get_state().numpy().tobytes()),
)
