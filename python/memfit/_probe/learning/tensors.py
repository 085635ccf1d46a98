"""Hears where a guess leaves the card for the job's own code: as a number, or as the answer of a test."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..core import channel
from ..core.imports import when_imported
from ..core.users_code import USER, origin
from ..values import guesses, memory
from . import branches, numbers, plateau

_C: Any = torch._C
_set_frame_compiler = _C._dynamo.eval_frame.set_eval_frame


def install() -> None:
    if (channel.setting("trial") or {}).get("steers"):
        for name in ("item", "__bool__"):
            setattr(Tensor, name, _watched(getattr(Tensor, name)))


def _answer(test: Tensor, natural: bool, frame: FrameType) -> bool:
    if memory.trust(test) == memory.REAL:
        return natural
    by_operator, by_function = branches.ordering_at(frame.f_code.co_filename, frame.f_lineno)
    if guesses.is_undecided(test) and (by_operator or not by_function):
        return branches.answer(natural, frame)
    if by_operator or by_function:
        plateau.note_comparison(frame)
    return natural


def _watched(read: Any) -> Any:
    def watched(tensor: Tensor) -> Any:
        value = read(tensor)
        # In a compiled function's eager stretches, torch.compile would try to compile the probe.
        compiler = _set_frame_compiler(None)
        try:
            frame = sys._getframe().f_back
            if frame is None or type(tensor) is not Tensor or origin(frame.f_code.co_filename) != USER:
                return value
            if type(value) is bool:
                return _answer(tensor, value, frame)
            return value if memory.trust(tensor) == memory.REAL else numbers.marked(value)
        finally:
            _set_frame_compiler(compiler)

    watched.__name__ = read.__name__
    when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(watched.__code__))
    return watched
