"""The points in a job's cycle at which a change can be made."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ..libraries import is_library_path

_PROBE = __name__.partition(".")[0]


def around_models(
    context: Callable[[torch.nn.Module], contextlib.AbstractContextManager[Any] | None],
) -> None:
    """Runs each outermost call of a module with weights inside `context(module)`, if that gives one."""
    call: Any = torch.nn.Module._call_impl
    thread = threading.local()

    @functools.wraps(call)
    def _call_impl(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(thread, "inside", False) or not has_weights(self):
            return call(self, *args, **kwargs)
        thread.inside = True
        try:
            with context(self) or contextlib.nullcontext():
                return call(self, *args, **kwargs)
        finally:
            thread.inside = False

    torch.nn.Module._call_impl = _call_impl  # type: ignore[method-assign]


def before_backward(callback: Callable[[], None]) -> None:
    autograd = vars(sys.modules["torch.autograd"])
    run_backward = autograd["_engine_run_backward"]

    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        callback()
        return run_backward(*args, **kwargs)

    autograd["_engine_run_backward"] = _engine_run_backward


def has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def user_frames() -> Iterator[FrameType]:
    """The frames of the user's own code on this thread, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if not (is_library_path(path) or path.startswith("<frozen") or module.startswith(_PROBE)):
            yield frame
        frame = frame.f_back
