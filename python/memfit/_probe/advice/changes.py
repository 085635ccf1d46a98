"""Makes one change to an unmodified job, as editing its script would."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from . import hooks
from .survey import FUSABLE

Change = dict[str, Any]


def apply(change: Change) -> None:
    _APPLIERS[change["kind"]](change)


def _expand_segments(change: Change) -> None:
    def configure() -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.memory._set_allocator_settings(change["target"])

    torch.cuda._lazy_call(configure)  # type: ignore[no-untyped-call]


def _fuse_optimizers(_change: Change) -> None:
    def fuse(optimizer_class: Any) -> None:
        construct = optimizer_class.__init__

        @functools.wraps(construct)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if type(self) is optimizer_class:
                kwargs.update(fused=True, foreach=None)
            construct(self, *args, **kwargs)

        optimizer_class.__init__ = __init__

    for optimizer_class in FUSABLE:
        fuse(optimizer_class)


def _autocast(_change: Change) -> None:
    """From a training step's first forward call to its backward pass, which takes in the loss."""
    open_contexts: list[Any] = []

    def enter(model: torch.nn.Module) -> None:
        if not open_contexts and model.training and torch.is_grad_enabled() and not hooks.in_backward():
            open_contexts.append(torch.autocast("cuda", dtype=torch.bfloat16))
            open_contexts[0].__enter__()

    def leave() -> None:
        if open_contexts:
            open_contexts.pop().__exit__(None, None, None)

    hooks.around_models(enter)
    hooks.before_backward(leave)


def _checkpoint(change: Change) -> None:
    changed: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def run_advised_code(model: torch.nn.Module) -> None:
        if type(model).__name__ == change["target"] and model.training and model not in changed:
            changed.add(model)
            exec(change["code"], {change["name"]: model})

    hooks.around_models(run_advised_code)


def _delete_holder(change: Change) -> None:
    """Runs the advised `del` at the first model call after the holder was filled."""
    done = False

    def delete(_model: torch.nn.Module) -> None:
        nonlocal done
        done = done or any(_run_in(frame, change["code"]) for frame in hooks.user_frames())

    hooks.around_models(delete)


def _run_in(frame: FrameType, deletion: str) -> bool:
    name = deletion.removeprefix("del ")
    variables = frame.f_locals
    if name in variables and variables is not frame.f_globals:
        # A function's variable cannot be deleted from outside, only rebound.
        variables[name] = None
        with contextlib.suppress(AttributeError):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        return True
    for scope in (dict(variables), frame.f_globals):
        if name in scope and scope is not frame.f_globals:
            continue
        with contextlib.suppress(NameError, LookupError, AttributeError, SyntaxError, TypeError):
            exec(deletion, frame.f_globals, scope)
            return True
    return False


def _no_grad(change: Change) -> None:
    def is_named_call(frame: FrameType) -> bool:
        same_file = os.path.abspath(frame.f_code.co_filename) == os.path.abspath(change.get("file") or "")
        return same_file and frame.f_lineno == change.get("line")

    def context(model: torch.nn.Module) -> Any:
        return torch.no_grad() if not model.training or any(map(is_named_call, hooks.user_frames())) else None

    hooks.around_models(context)


_APPLIERS: dict[str, Callable[[Change], None]] = {
    "expandable-segments": _expand_segments,
    "fused-optimizer": _fuse_optimizers,
    "bf16-autocast": _autocast,
    "activation-checkpointing": _checkpoint,
    "release": _delete_holder,
    "no-grad": _no_grad,
}
