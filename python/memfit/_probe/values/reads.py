"""Notices where real values are read out of tensors, as by `int(lengths.max())`. They may size anything.

While a model's call is traced, each operator on real values is noted. Those that lead from its inputs to a
read make a `Program`, which tells on the CPU what a later call would read, without making that call.
"""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import events
from ..core import crash, patches
from ..core.users_code import LIBRARY, PLUMBING, USER, frames, origin
from . import memory, storages
from .operators import Call, Operator, tensors_in

_C: Any = torch._C
_MOST_BYTES = 16 << 20
_MOST_STEPS = 400

# Reads of real values: all, and those of a batch's that the job's own lines make outside its models.
count = by_own_lines = 0
# The storages of the latest batches, and the native kernels' board, which sees whether the CPU uses them.
of_batches: set[int] = set()
board: Any = None
# They are kept alive, so that no other takes their addresses.
_batches: deque[dict[int, Any]] = deque(maxlen=2)
trace: Trace | None = None
on_trace: Callable[[], None] = type(None)
_undo: list[Callable[[], None]] = []


class _View(NamedTuple):
    """Where a tensor lay. It does not keep the tensor alive."""

    storage: int
    layout: storages.Layout
    size: int


class _Step(NamedTuple):
    # None for values that come from elsewhere, which are then in `args`, or for a plain read.
    operator: Operator | None
    args: Any
    kwargs: dict[str, Any]
    reads: list[_View]
    writes: list[_View]
    fresh: list[_View]
    is_read: bool


def _view(tensor: Tensor) -> _View:
    return _View(_C._storage_address(tensor), memory.layout(tensor), memory.span(tensor))


def is_real(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_meta) and memory.trust(tensor) == memory.REAL


def _mapped(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if type(value) is dict:
        return {name: _mapped(item, kind, replace) for name, item in value.items()}
    return type(value)(_mapped(it, kind, replace) for it in value) if type(value) in (list, tuple) else value


def _answer(result: Any) -> Any:
    """A number, or the shapes of results whose size is what was read."""
    return tuple(it.shape for it in tensors_in(result)) or repr(result)


def _digest(tensor: Tensor) -> int:
    return hash(ctypes.string_at(tensor.data_ptr(), memory.span(tensor)))


def note(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Called after each operator that reads values out, and after all others while a call is traced."""
    global count, by_own_lines
    call = Call(operator, None, args, kwargs)
    if all(map(is_real, call.reads)):
        count += operator.is_read
        by_own_lines += operator.is_read and any(map(may_be_of_a_batch, call.reads)) and is_by_own_lines()
        if trace is not None:
            trace.add(call, result)
        return
    if operator.is_read:
        crash.note_guess()
    if trace is not None:
        trace.forget(call.written(result))


def note_batch(tensors: list[Tensor]) -> None:
    """A loader may fetch one batch ahead, so the one before still counts."""
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu and _C._has_storage(tensor)]
    _batches.append({_C._storage_address(tensor): tensor for tensor in on_cpu})
    of_batches.clear()
    of_batches.update(*_batches)
    if board is not None:
        board.set_used_batch(False)


def note_download() -> None:
    """Real values have come back from the card."""
    if board is not None:
        board.set_used_batch(True)


def may_be_of_a_batch(tensor: Tensor) -> bool:
    return (
        not tensor.is_cpu
        or board is None
        or board.has_used_batch()
        or _C._storage_address(tensor) in of_batches
    )


def begin(inputs: list[Tensor] | None) -> Trace:
    """With no `inputs` it only notices whether anything is read."""
    global trace
    begun = Trace(inputs)
    trace = begun if inputs is not None else None
    on_trace()
    _undo.extend(watch_plain_reads(begun.add_plain_read))
    return begun


def watch_plain_reads(on_read: Callable[[Tensor], None]) -> list[Callable[[], None]]:
    """Of the functions that read a tensor's memory with no operator. Returns what ends that."""

    def around(place: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        on_read(args[place])
        return original(*args, **kwargs)

    readers = ((Tensor, "tolist", 0), (Tensor, "numpy", 0), (torch._VF, "_pack_padded_sequence", 1))
    return [patches.wrap(owner, name, functools.partial(around, place)) for owner, name, place in readers]


def is_by_own_lines() -> bool:
    """Whether the caller was reached from outside the job's models, and not by PyTorch itself."""
    caller = None if events.in_model() else next(frames(USER, LIBRARY, PLUMBING), None)
    return caller is not None and origin(caller.f_code.co_filename) != PLUMBING


def end() -> None:
    global trace
    trace = None
    on_trace()
    patches.undo(_undo)


class Trace:
    def __init__(self, inputs: list[Tensor] | None) -> None:
        self._is_noting, self._count = inputs is not None, count
        self._inputs = [(place, _view(it)) for place, it in enumerate(inputs or ()) if is_real(it)]
        self._known = {view.storage for _, view in self._inputs}
        self._steps: list[_Step] = []
        self.answers: tuple[Any, ...] = ()

    @property
    def has_read(self) -> bool:
        return count > self._count

    def forget(self, guesses: list[Tensor]) -> None:
        self._known.difference_update(_C._storage_address(it) for it in guesses if _C._has_storage(it))

    def add_plain_read(self, tensor: Tensor) -> None:
        global count
        count += is_real(tensor)
        if self._is_noting and is_real(tensor):
            values = memory.view(tensor)
            self._steps.append(_Step(None, (), {}, [self._source(tensor)], [], [], True))
            self.answers += (_digest(values),)

    def add(self, call: Call, result: Any) -> None:
        written, fresh = call.written(result), tensors_in(call.fresh(result))
        if not all(map(is_real, written)):
            return self.forget(written)
        reads = list(map(self._source, call.reads))
        args, kwargs = _mapped((call.args, call.kwargs), Tensor, _view)
        is_read, views = call.operator.is_read, list(map(_view, written))
        # The card's random numbers cannot be drawn ahead.
        operator = None if call.operator.is_random and any(it.is_cuda for it in written) else call.operator
        self._steps.append(
            _Step(
                operator, args if operator else None, kwargs, reads, views, list(map(_view, fresh)), is_read
            )
        )
        self.answers += (_answer(result),) if is_read else ()
        for tensor, view in zip(written, views):
            storages.mark(tensor)
            self._known.add(view.storage)
        return None

    def _source(self, tensor: Tensor) -> _View:
        """What no noted operator wrote, and is no input, is a constant."""
        view = _view(tensor)
        if view.storage not in self._known:
            values = (
                ctypes.string_at(memory.view(tensor).data_ptr(), view.size)
                if view.size <= _MOST_BYTES
                else None
            )
            self._steps.append(_Step(None, values, {}, [], [view], [], False))
        return view

    def program(self, inputs: list[Tensor], draws: Tensor) -> Program | None:
        """None unless it gives the answers that the call got."""
        wanted: set[int] = set()
        steps: list[_Step] = []
        for step in reversed(self._steps):
            if step.is_read or any(view.storage in wanted for view in step.writes):
                steps.insert(0, step)
                wanted.update(view.storage for view in step.reads)
        sources = [(place, view) for place, view in self._inputs if view.storage in wanted]
        changed = {view.storage for step in steps for view in step.writes}
        views = [
            *(view for _, view in sources),
            *(it for step in steps for it in (*step.reads, *step.writes)),
        ]
        is_possible = all(step.args is not None for step in steps) and all(
            it.size <= _MOST_BYTES for it in views
        )
        if not is_possible or len(steps) > _MOST_STEPS or any(view.storage in changed for _, view in sources):
            return None
        program, now = Program(sources, steps, views), torch.get_rng_state()
        is_right = program.answers(inputs, draws) == self.answers
        torch.set_rng_state(now)
        return program if is_right else None


class Program:
    """It has a copy of its own of the bytes of each storage, in which the tensors lie as they did."""

    def __init__(self, sources: list[tuple[int, _View]], steps: list[_Step], views: list[_View]) -> None:
        # Only views that overlap share a copy, since a new storage may have a freed one's identity.
        ends: dict[tuple[int, int], int] = {}
        extents: dict[tuple[int, int], tuple[int, int]] = {}
        extent = (0, 0)
        for storage, start, size in sorted({(it.storage, it.layout.start, it.size) for it in views}):
            if storage != extent[0] or start > ends.get(extent, -1):
                extent = storage, start - start % 16
            extents[storage, start], ends[extent] = extent, max(ends.get(extent, 0), start + size)
        self._copies = {
            it: torch.empty(end - it[1] + 16, dtype=torch.uint8, device="cpu") for it, end in ends.items()
        }

        def twin(view: _View) -> Tensor:
            own = extents[view.storage, view.layout.start]
            return memory.alias(self._copies[own].data_ptr() + view.layout.start - own[1], *view.layout[1:])

        with memory.cpu_only():
            self._sources = [(place, twin(view), view.size) for place, view in sources]
            self._steps = [_Step(*_mapped(tuple(step), _View, twin)) for step in steps]

    def answers(self, inputs: list[Tensor], draws: Tensor | None) -> tuple[Any, ...]:
        """What a call with these inputs would read, up to the first size that differs."""
        for place, twin, size in self._sources:
            if not is_real(inputs[place]) or memory.span(inputs[place]) != size:
                return ("other inputs",)
            ctypes.memmove(twin.data_ptr(), memory.view(inputs[place]).data_ptr(), size)
        if draws is not None:
            torch.set_rng_state(draws)
        answers: list[Any] = []
        with memory.cpu_only():
            try:
                for step in self._steps:
                    self._perform(step, answers)
            except (RuntimeError, IndexError, ValueError):
                answers.append("ended")
        return tuple(answers)

    @staticmethod
    def _perform(step: Any, answers: list[Any]) -> None:
        if step.operator is None and step.is_read:
            answers.append(_digest(step.reads[0]))
        elif step.operator is None:
            ctypes.memmove(step.writes[0].data_ptr(), step.args, len(step.args))
        else:
            call = Call(step.operator, None, step.args, step.kwargs)
            result = call.on_cpu(lambda tensor: tensor)
            answers += [_answer(result)] if step.is_read else []
            for twin, value in zip(step.fresh, tensors_in(call.fresh(result))):
                if twin.shape != value.shape:
                    raise ValueError
                twin.copy_(value)
