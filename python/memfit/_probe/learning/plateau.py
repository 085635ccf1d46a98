"""Notices that the job compares its results with earlier ones. A further trial has them level off."""

from __future__ import annotations

from types import FrameType
from typing import Any

from ..core import channel
from ..core.imports import when_imported
from ..core.patches import wrap
from ..core.users_code import LIBRARY, USER, frames

_has_told = False


def note_comparison(frame: FrameType | None = None) -> None:
    global _has_told
    frame = None if _has_told else frame or next(frames(USER), None) or next(frames(LIBRARY), None)
    if frame is not None:
        _has_told = True
        channel.send("compares", file=frame.f_code.co_filename, line=frame.f_lineno)


def install(guess: type) -> None:
    """For the places where a `guess` loses its type before it is compared."""

    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        note_comparison()
        return original(*args, **kwargs)

    def mean(original: Any, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is list and args[0] and type(args[0][-1]) is guess:
            note_comparison()
        return original(*args, **kwargs)

    when_imported("torch.optim.lr_scheduler", lambda module: wrap(module.ReduceLROnPlateau, "step", step))
    # Not `numpy.mean` itself, which other libraries know by its identity.
    when_imported("numpy._core._methods", lambda module: wrap(module, "_mean", mean))
