"""Tells the launcher of the exception that ended the job, and whether a guessed value lies behind it."""

from __future__ import annotations

import ast
import itertools
import linecache
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType, FrameType

from . import channel, source
from .users_code import LIBRARY, USER, frames, origin, place, variables

_OF_A_VALUE = (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError)
_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)
_CALLERS = 3
_LONGEST_ERROR = 2000

# By function and line: where a guess was read, on that line or in what it called.
_guesses: defaultdict[CodeType, dict[int, str]] = defaultdict(dict)


def note_guess() -> None:
    """The caller is about to hand the job a value that was not computed."""
    callers = list(itertools.islice(frames(USER, LIBRARY), _CALLERS))
    for frame in callers:
        if frame.f_lineno not in _guesses[frame.f_code]:
            _guesses[frame.f_code][frame.f_lineno] = place(callers[0])


def report() -> None:
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None:
        return
    stack = [
        it
        for it in traceback.walk_tb(error.__traceback__)
        if origin(it[0].f_code.co_filename) in (USER, LIBRARY)
    ]
    line = linecache.getline(stack[-1][0].f_code.co_filename, stack[-1][1]) if stack else ""
    causes = (_guess_behind(error, *it, is_last=it is stack[-1]) for it in reversed(stack))
    channel.send(
        "crash",
        error=(line + "".join(traceback.format_exception_only(type(error), error)))[:_LONGEST_ERROR]
        .encode(errors="replace")
        .decode(),
        guess_at=next(filter(None, causes), None) if isinstance(error, _OF_A_VALUE) else None,
        has_empty_loader=any(_is_empty_loader(value) for frame, _ in stack for _, value in variables(frame)),
    )


def _is_empty_loader(value: object) -> bool:
    loader = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
    try:
        return issubclass(type(value), loader) and len(value) == 0  # type: ignore[arg-type]
    except Exception:  # It streams, or was not made whole.
        return False


def _names(nodes: Iterable[ast.AST], context: type) -> set[str]:
    inside = (it for node in nodes for it in ast.walk(node))
    return {it.id for it in inside if isinstance(it, ast.Name) and isinstance(it.ctx, context)}


def _guess_behind(error: BaseException, frame: FrameType, line: int, is_last: bool) -> str | None:
    """Follows guesses through the assignments of one function, to the line that failed."""
    read_at = _guesses.get(frame.f_code)
    if not read_at:
        return None
    file = frame.f_code.co_filename
    tainted: dict[str, str] = {}
    for number in range(min(read_at), line):
        for node in source.around(file, number):
            if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
                used = sorted(_names([node], ast.Load) & set(tainted))
                if found := read_at.get(number) or (used and tainted[used[0]]):
                    tainted.update(dict.fromkeys(_names([node], ast.Store), found))
    nodes = source.around(file, line)
    statements = [it for it in nodes if isinstance(it, ast.stmt)]
    suspects: list[ast.AST] = list(statements[-1:])
    if is_last and isinstance(error, ZeroDivisionError):
        suspects = [it.right for it in nodes if isinstance(it, ast.BinOp) and isinstance(it.op, _DIVISIONS)]
    elif len(statements) > 1 and isinstance(statements[-1], ast.Raise) and isinstance(statements[-2], ast.If):
        suspects = [statements[-2].test]
    elif statements and hasattr(statements[-1], "body"):
        return None
    for suspect in suspects:
        if used := sorted(_names([suspect], ast.Load) & set(tainted)):
            return tainted[used[0]]
        is_computed = not isinstance(suspect, (ast.Name, ast.Constant))
        lines = [number for number in read_at if source.spans(suspect, number)]
        if is_last and is_computed and lines:
            return read_at[lines[0]]
    return None
