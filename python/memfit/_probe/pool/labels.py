"""Labels a real run's blocks with the phase, module and line that made them.

The allocator never calls Python. It copies one word into each block: the index of the label in
its low half, and in its high half the step, by which the launcher recognises growth.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import pool
from ..libraries import is_library_path

# Each has its own count of steps, so that a long evaluation does not hide growth in training.
_TRAINING, _INFERENCE = 0, 1
_MOST_LABELS = 100_000
_PROBE_FOLDER = __file__.rpartition("/pool/")[0]

_cell = pool.label_cell()
_clocks = [0, 0]
# Phase, module, line and clock.
_indices: dict[tuple[str, str, str, int], int] = {("set-up", "", "", _TRAINING): 0}
_names: dict[int, tuple[weakref.ref[torch.nn.Module], str]] = {}
_thread = threading.local()


def install() -> None:
    _hook_forward()
    _hook_backward()
    register_optimizer_step_pre_hook(lambda *_: _mark("optimizer step"))
    register_optimizer_step_post_hook(lambda *_: _mark("after the optimizer step"))


def table() -> dict[str, Any]:
    def text(phase: str, module: str, line: str) -> str:
        whole = phase + (f" of {module}" if module else "") + (f" at {line}" if line else "")
        return whole.encode(errors="replace").decode()

    return {
        "labels": [{"text": text(*key[:3]), "clock": key[3]} for key in list(_indices)],
        "clocks": _clocks,
    }


def _label(phase: str, module: str, line: str, clock: int) -> int:
    key = (phase, module, line, clock)
    index = _indices.get(key)
    if index is None:
        index = _indices.setdefault(key, len(_indices)) if len(_indices) < _MOST_LABELS else 0
    return _clocks[clock] << 32 | index


def _mark(phase: str, ticks: int = 0) -> None:
    if not torch.compiler.is_compiling():
        _clocks[_TRAINING] += ticks
        _cell.value = _label(phase, "", _users_line(), _TRAINING)


def _users_line() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        name = _users_file(frame.f_code.co_filename)
        if name:
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@functools.lru_cache(maxsize=4096)
def _users_file(path: str) -> str:
    is_users = not (is_library_path(path) or path.startswith("<frozen"))
    return path.rpartition("/")[2] if is_users and not path.startswith(_PROBE_FOLDER) else ""


def _name(module: torch.nn.Module) -> str:
    known = _names.get(id(module))
    return known[1] if known is not None and known[0]() is module else type(module).__name__


def _learn_names(model: torch.nn.Module) -> None:
    def forget(key: int, _reference: object) -> None:
        _names.pop(key, None)

    known = _names.get(id(model))
    if known is None or known[0]() is not model:
        for name, module in torch.nn.Module.named_modules(model, prefix=type(model).__name__):
            _names[id(module)] = (weakref.ref(module, functools.partial(forget, id(module))), name)


def _hook_forward() -> None:
    # A global forward hook would move every call onto the slow path, which holds its inputs longer.
    call = torch.nn.Module._call_impl

    @functools.wraps(call)
    def _call_impl(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(self, *args, **kwargs)  # type: ignore[no-untyped-call]
        outer = getattr(_thread, "place", None)
        place = _thread.place = outer or _begin_step(self)
        outer_label = _cell.value
        _cell.value = _label("forward", _name(self), *place)
        try:
            return call(self, *args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            _thread.place = outer
            _cell.value = outer_label if outer else _label("after the forward pass", _name(self), *place)

    torch.nn.Module._call_impl = _call_impl  # type: ignore[method-assign]
    _unhook_before_compiling(_call_impl, call)


def _begin_step(model: torch.nn.Module) -> tuple[str, int]:
    _learn_names(model)
    clock = _TRAINING if model.training and torch.is_grad_enabled() else _INFERENCE
    _clocks[clock] += 1
    return _users_line(), clock


def _unhook_before_compiling(hook: Callable[..., Any], original: Callable[..., Any]) -> None:
    """All modules would share the hook's code, and so the compiler's limit of variants for one function."""
    compile_ = torch.compile

    @functools.wraps(compile_)
    def compile(*args: Any, **kwargs: Any) -> Any:
        if torch.compile is compile:
            torch.compile = compile_
        if torch.nn.Module._call_impl is hook:
            torch.nn.Module._call_impl = original  # type: ignore[method-assign]
        return compile_(*args, **kwargs)

    torch.compile = compile


def _hook_backward() -> None:
    autograd = vars(sys.modules["torch.autograd"])
    run_backward = autograd.get("_engine_run_backward")
    if run_backward is None:
        return

    @functools.wraps(run_backward)
    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        _mark("backward", ticks=1)
        try:
            return run_backward(*args, **kwargs)
        finally:
            _mark("after the backward pass")

    autograd["_engine_run_backward"] = _engine_run_backward
