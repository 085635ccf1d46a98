"""Numbers that know that they are guesses or readings of the clock, and so tell which tests they steer."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from dis import opmap
from typing import Any

from ..core import channel
from ..core.imports import when_imported
from ..core.users_code import USER, origin
from . import branches, plateau


class Guess(float):
    __slots__ = ()


class GuessedCount(int):
    __slots__ = ()


class Moment(float):
    __slots__ = ()


_PLAIN: dict[type, type] = {Guess: float, GuessedCount: int, Moment: float, float: float, int: int}


def marked(value: float, is_clock: bool = False) -> Any:
    """For the job's own code, which may yet refuse a number of another type."""
    channel.send_once("shortcut", what="steering")
    return _marked(value, is_clock)


def _marked(value: Any, is_clock: bool) -> Any:
    kinds: dict[type, Any] = {float: Moment} if is_clock else {float: Guess, int: GuessedCount}
    return kinds[type(value)](value) if type(value) in kinds else value


def _plain(value: Any) -> Any:
    return _PLAIN[type(value)](value) if type(value) in _PLAIN else value


def _arithmetic(operation: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if not all(isinstance(operand, (int, float)) for operand in operands):
            return NotImplemented
        result = operation(*map(_plain, reversed(operands) if is_reflected else operands))
        return _marked(result, Moment in map(type, operands))

    return apply


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def compare(number: Any, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        natural, frame = bool(operation(_plain(number), _plain(other))), sys._getframe(1)
        if type(number) in (Guess, GuessedCount) and type(other) in (Guess, GuessedCount):
            plateau.note_comparison(frame)
        # `min` and `sorted` compare too.
        if (
            origin(frame.f_code.co_filename) != USER
            or frame.f_code.co_code[frame.f_lasti] != opmap["COMPARE_OP"]
        ):
            return natural
        is_clock = Moment in (type(number), type(other))
        if (
            math.isfinite(other)
            and math.isfinite(number)
            and (is_clock or type(other) not in (Guess, GuessedCount))
        ):
            return branches.answer(natural, frame, is_clock)
        branches.note_answer(natural, frame, is_threshold=False)
        return natural

    return compare


def _reduce(number: Any, _protocol: int) -> Any:
    return _PLAIN[type(number)], (_plain(number),)


def _teach_yaml(yaml: Any) -> None:
    for representer in (yaml.SafeRepresenter, yaml.Representer):
        for kind in (Guess, GuessedCount, Moment):
            representer.add_representer(kind, lambda dumper, value: dumper.represent_data(_plain(value)))


def install() -> None:
    methods = {f"__{name}__": _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")}
    for name in ("add", "sub", "mul", "truediv"):
        methods[f"__{name}__"] = _arithmetic(getattr(operator, name))
        methods[f"__r{name}__"] = _arithmetic(getattr(operator, name), is_reflected=True)
    methods.update(__neg__=_arithmetic(operator.neg), __abs__=_arithmetic(abs), __reduce_ex__=_reduce)
    for kind in (Guess, GuessedCount, Moment):
        for name, method in methods.items():
            setattr(kind, name, method)
    plateau.install(Guess)
    when_imported("yaml.representer", _teach_yaml)
    # A checkpoint holds such a number as a call of its plain type.
    when_imported("torch", lambda torch: torch.serialization.add_safe_globals([float, int]))
