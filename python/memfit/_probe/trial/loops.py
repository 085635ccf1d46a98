"""Reads which loops the job is in, how far each has come, and what can end it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..core import source
from ..core.users_code import frames, variables

_WRAPPERS = ("tqdm", "track", "progress_bar", "enumerate")
_ARITHMETIC = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Call)
_PURE_FUNCTIONS = {"len": len, "int": int, "min": min, "max": max, "range": range, "trange": range}


class Loop(NamedTuple):
    place: str
    # Counted from 0. Both are None unless it goes through a range or counts up to a limit.
    turn: int | None
    turns: int | None
    # A test of something other than counts, such as a score, can end it.
    ends_by_results: bool
    # The line of a test of the date, which cannot be answered as one of `time.time()` is.
    date_test: int | None = None


UNKNOWN = Loop("", None, None, False)


def enclosing(whose: int) -> list[Loop]:
    """Outermost first."""
    return [
        _read(node, frame)
        for frame in reversed(list(frames(whose)))
        for node in source.around(frame.f_code.co_filename, frame.f_lineno)
        if isinstance(node, (ast.For, ast.While)) and frame.f_lineno >= node.body[0].lineno
    ]


def share_done(loops: list[Loop], batches: tuple[int, int] | None) -> float | None:
    """How much of the outermost loop is behind. `batches` is the position in a pass through a loader."""
    positions = [None if loop.turn is None or not loop.turns else (loop.turn, loop.turns) for loop in loops]
    if positions.count(None) == 1:
        positions[positions.index(None)] = batches
    done, weight = 0.0, 1.0
    for position in positions:
        if position is None:
            break
        weight /= position[1]
        done += position[0] * weight
    return done if positions and positions[0] else None


class Exits:
    """Notices a training loop that a test of results ended before its time."""

    def __init__(self) -> None:
        # How it stood when it was first and last seen, with the count of events then.
        self._open: list[tuple[Loop, int]] = []
        self._early: tuple[str, str] | None = None

    def note(self, loops: list[Loop], events: int, is_training: bool) -> None:
        loop = next((loop for loop in loops if loop.ends_by_results), None)
        last = self._open[-1][0] if self._open else None
        if loop and last and loop.place == last.place and (loop.turn or 0) >= (last.turn or 0):
            self._open[1:] = [(loop, events)]
        elif is_training:
            self.left_early(events)
            self._open = [(loop, events)] if loop else []

    def left_early(self, events: int) -> tuple[str, str] | None:
        """Its place, and when. The events since it was last seen tell whether it could finish."""
        if self._open and not self._early:
            (first, began), (last, seen) = self._open[0], self._open[-1]
            if last.turn is None or last.turns is None:
                self._early = last.place, "at a turn that memfit cannot count"
            elif last.turns - 1 - last.turn > 2 * (events - seen) * max(
                last.turn - (first.turn or 0), 1
            ) / max(seen - began, 1):
                self._early = last.place, f"after about {last.turn + 1:,} of its {last.turns:,} turns"
        return self._early


def _under_tests(
    node: ast.AST, tests: tuple[ast.expr, ...], depth: int
) -> Iterator[tuple[ast.AST, Any, int]]:
    """Each node within, with the tests that lead to it and the count of further loops around it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, source.SCOPES):
            yield child, tests, depth
            further = (*tests, child.test) if isinstance(child, ast.If) else tests
            yield from _under_tests(child, further, depth + isinstance(child, (ast.For, ast.While)))


def _results(nodes: list[tuple[ast.AST, Any, int]]) -> Any:
    """Tells whether an expression depends on what some call in the loop gave, and not only on counts."""
    results: set[str] = set()
    assigned: dict[str, list[ast.AST]] = {}
    for node, tests, _ in nodes:
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            # A bare flag, such as one for gradient accumulation, is no test of results.
            causes = [node.value, *(it for it in tests if not isinstance(it, ast.Attribute))]
            for name in _names(*getattr(node, "targets", None) or [node.target]):  # type: ignore[union-attr]
                assigned.setdefault(name, []).extend(causes)
        elif isinstance(node, ast.Call):
            # What is handed a result keeps it, as an object for early stopping does.
            holder = ast.unparse(node.func.value if isinstance(node.func, ast.Attribute) else node.func)
            assigned.setdefault(holder + ".", []).extend([*node.args, *node.keywords])

    def is_result(node: ast.AST) -> bool:
        holders = tuple(name for name in results if name.endswith("."))
        names = (
            it in results or (it not in assigned and f"{it}.".startswith(holders)) for it in _names(node)
        )
        return any(map(_is_foreign_call, ast.walk(node))) or any(names)

    while new := {
        name for name, causes in assigned.items() if name not in results and any(map(is_result, causes))
    }:
        results |= new
    return is_result


def _names(*nodes: ast.AST) -> Iterator[str]:
    """Whole dotted names, but not those of the functions that are called."""
    for node in nodes:
        if isinstance(node, (ast.Name, ast.Attribute)):
            yield ast.unparse(node)
        else:
            yield from _names(
                *(it for it in ast.iter_child_nodes(node) if it is not getattr(node, "func", None))
            )


@functools.cache
def _form(loop: ast.For | ast.While) -> tuple[list[tuple[Any, Any]], bool]:
    """The code of each counter with that of its range, and whether results can end the loop."""
    nodes = list(_under_tests(loop, (), 0))
    exits = [
        tests for it, tests, depth in nodes if type(it) is ast.Return or (type(it) is ast.Break and not depth)
    ]
    is_result, counts = _results(nodes), []
    limits: list[tuple[ast.expr, Any]] = [
        (tests[-1], (ast.GtE, ast.Gt)) for tests in exits if tests and not any(map(is_result, tests))
    ]
    if isinstance(loop, ast.While):
        limits.append((loop.test, (ast.Lt, ast.LtE)))
    else:
        numbers, target = loop.iter, loop.target
        while isinstance(numbers, ast.Call) and numbers.args and _called(numbers) in (*_WRAPPERS, "zip"):
            if isinstance(target, ast.Tuple) and _called(numbers) in ("zip", "enumerate"):
                target = target.elts[_called(numbers) == "enumerate"]
            numbers = numbers.args[0]
        if isinstance(numbers, ast.Call) and _called(numbers) == "trange":
            numbers = ast.Call(ast.Name("range"), numbers.args, [])
        counts.append((ast.unparse(target), ast.unparse(numbers)))
    for test, kinds in limits:
        if isinstance(test, ast.Compare) and type(test.ops[0]) in kinds:
            limit = f"range(({ast.unparse(test.comparators[0])}) + {kinds.index(type(test.ops[0]))})"
            counts.append((ast.unparse(test.left), limit))
    pairs = [(_pure(counter), _pure(numbers)) for counter, numbers in counts]
    return [pair for pair in pairs if all(pair)], any(is_result(test) for tests in exits for test in tests)


@functools.cache
def _date_test(loop: ast.For | ast.While) -> int | None:
    def has_date(node: ast.AST) -> bool:
        calls = (it for it in ast.walk(node) if isinstance(it, ast.Call))
        return any(_called(it) in ("now", "utcnow") for it in calls) or not dates.isdisjoint(_names(node))

    dates: set[str] = set()
    for node in ast.walk(loop):
        dates.update(_names(*node.targets) if isinstance(node, ast.Assign) and has_date(node.value) else ())
    return next((it.lineno for it in ast.walk(loop) if isinstance(it, ast.If) and has_date(it.test)), None)


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _is_foreign_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) not in _PURE_FUNCTIONS


def _pure(text: str) -> Any:
    """Compiled, if it only looks things up and does arithmetic."""
    tree = ast.parse(text, mode="eval")
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    is_pure = all(isinstance(node, _ARITHMETIC) and not _is_foreign_call(node) for node in nodes)
    return compile(tree, "<loop>", "eval") if is_pure else None


def _read(loop: ast.For | ast.While, frame: FrameType) -> Loop:
    counts, ends_by_results = _form(loop)
    scope = {**frame.f_globals, **dict(variables(frame)), **_PURE_FUNCTIONS} if counts else {}
    positions: list[Any] = []
    for counter, numbers in counts:
        try:
            now, sequence = eval(counter, scope), eval(numbers, scope)
            sequence = getattr(sequence, "iterable", sequence)
            if type(now) is int and type(sequence) is range:
                positions.append((sequence.index(now), len(sequence)))
        except Exception:  # The job has given a name another meaning since the loop began.
            continue
    # Of several limits, the nearest ends the loop.
    turn, turns = max(positions, key=lambda it: (it[0] / it[1], -it[1]), default=(None, None))
    return Loop(f"{frame.f_code.co_filename}:{loop.lineno}", turn, turns, ends_by_results, _date_test(loop))
