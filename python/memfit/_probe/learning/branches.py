"""Answers the job's own tests of a guess against a threshold, or of the clock.

A test takes the side that does not leave. If neither does, it takes both in time. One that cannot be answered
so keeps its own answer, and is named if that was always no.
"""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from ..core import channel, source
from ..core.users_code import place
from . import pace

_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_LEAVING = (ast.Raise, ast.Break, ast.Continue, ast.Return)


class _Test(NamedTuple):
    # The answer that leads into its body.
    to_enter: bool
    body_leaves: bool
    else_leaves: bool
    has_else: bool
    # It is an assertion, or the only way out of a loop.
    is_fixed: bool = False
    # Its body sets or returns a flag, which may as well end the run as begin a phase.
    is_flag: bool = False


_visits: Counter[str] = Counter()
_last_steps: dict[str, int] = {}
# The tests that were left alone, and whether each ever came out yes.
_left_alone: dict[str, bool] = {}


def answer(natural: bool, frame: FrameType, is_clock: bool = False) -> bool:
    test, where = _test_at(frame.f_code.co_filename, frame.f_lineno), place(frame)
    if test is None or test.is_flag:
        note_answer(natural == (test is None or test.to_enter), frame, is_threshold=True)
    if test is None or test.is_flag or test.is_fixed:
        return natural
    _visits[where] += 1
    visit, enters = _visits[where], natural == test.to_enter
    comes_every_step, _last_steps[where] = pace.steps - _last_steps.get(where, -2) <= 1, pace.steps
    if is_clock:
        # Ever more seldom, since what the clock starts is often slow.
        enters ^= visit & (visit - 1) == 0 and not (test.else_leaves if enters else test.body_leaves)
    elif test.body_leaves != test.else_leaves:
        enters = test.else_leaves
    else:
        enters = visit % 2 == 1 or not (test.has_else or comes_every_step)
    if natural != (enters == test.to_enter):
        channel.send_once("shortcut", what="steering")
    return enters == test.to_enter


def note_answer(is_yes: bool, frame: FrameType, is_threshold: bool) -> None:
    if is_threshold or (is_yes and _left_alone):
        _left_alone[place(frame)] = is_yes or _left_alone.get(place(frame), False)


@functools.cache
def ordering_at(file: str, line: int) -> tuple[bool, bool]:
    """Whether the line orders values with an operator, and with a function such as `max`."""
    nodes = source.around(file, line)
    return (
        any(isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERS) for node in nodes),
        any(
            isinstance(node, ast.Call) and ast.unparse(node.func) in ("min", "max", "sorted")
            for node in nodes
        ),
    )


def report(_stopped: bool) -> None:
    for where, was_ever_yes in _left_alone.items():
        if not was_ever_yes:
            channel.caveat("guess-steers", place=where)


@functools.cache
def _test_at(file: str, line: int) -> _Test | None:
    around = source.around(file, line)
    kinds = (ast.If, ast.IfExp, ast.While, ast.Assert)
    node = next(
        (it for it in reversed(around) if isinstance(it, kinds) and source.spans(it.test, line)), None
    )
    if node is None:
        return None
    parts = [part for part in _parts(node.test, True) if source.spans(part[0], line)]
    likely = [
        it
        for it in parts
        if isinstance(it[0], ast.Call) or isinstance(getattr(it[0], "ops", [0])[0], _ORDERS)
    ]
    signs = {sign for _, sign in likely or parts}
    if isinstance(node, (ast.While, ast.Assert)):
        return _Test(True, False, False, False, is_fixed=True)
    if len(signs) != 1:
        return None
    if isinstance(node, ast.IfExp):
        return _Test(signs.pop(), False, False, True)
    loop = next((it for it in reversed(around) if isinstance(it, (ast.For, ast.While))), None)
    is_endless = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)
    is_only_way_out = is_endless and any(
        isinstance(it, (ast.Break, ast.Return)) for it in (*node.body, *node.orelse)
    )
    is_flag = any(getattr(getattr(it, "value", None), "value", None) is True for it in node.body)
    leaves = _leaves(node.body), _leaves(node.orelse)
    return _Test(
        signs.pop(),
        *leaves,
        bool(node.orelse),
        is_only_way_out,
        is_flag and loop is None if leaves[0] else is_flag,
    )


def _parts(test: ast.expr, sign: bool) -> Iterator[tuple[ast.expr, bool]]:
    """What `and`, `or` and `not` join, each with the answer by which it helps the whole to hold."""
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _parts(value, sign)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _parts(test.operand, not sign)
    else:
        yield test, sign


def _leaves(statements: list[ast.stmt]) -> bool:
    def is_exit(statement: ast.stmt) -> bool:
        call = statement.value if isinstance(statement, ast.Expr) else None
        return isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("exit", "quit"))

    return any(isinstance(statement, _LEAVING) or is_exit(statement) for statement in statements)
