"""Notices a loop that catches an exception on every batch, and so never does its work.

Only a job that goes on without a step is traced, for a few batches, and never inside a model.
"""

from __future__ import annotations

import sys
from collections import Counter
from types import FrameType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from .. import allocator, events
from ..core import channel, ending
from ..core.users_code import USER, frames, origin, place

# Of the batches drawn, the training calls and the other calls, each.
_TRACED = range(2, 34)
_REPEATS = 2


class Swallowed(events.Listener):
    def __init__(self) -> None:
        self._events: Counter[object] = Counter()
        self._caught: Counter[tuple[type[BaseException], str]] = Counter()
        self._messages: dict[type[BaseException], str] = {}
        self._in_flight: tuple[type[BaseException], str] | None = None
        self._latest: tuple[type[BaseException], str] | None = None
        self._has_optimizer = self._has_stepped = self._is_wanted = False
        self._tracer = self._on_call
        self._unsubscribe = events.subscribe(self)
        ending.before_end(self._report)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._has_optimizer = True

    def drew_batch(self, dataset: object, samples: int) -> None:
        self._count(id(dataset))
        self._trace(self._is_wanted)

    def before_model(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._count(model.training)
        self._trace(False)

    def after_model(self, model: Module) -> None:
        self._trace(self._is_wanted)

    def after_step(self, optimizer: Optimizer, is_new_step: bool) -> None:
        self._has_stepped = True
        self._trace(False)
        self._unsubscribe()

    def _count(self, kind: object) -> None:
        self._events[kind] += 1
        self._is_wanted = self._events[kind] in _TRACED

    def _trace(self, is_on: bool) -> None:
        # A debugger's or a coverage tool's tracing stays.
        if sys.gettrace() is (None if is_on else self._tracer):
            for frame in frames(USER):
                frame.f_trace, frame.f_trace_lines = self._on_event if is_on else None, not is_on
            sys.settrace(self._tracer if is_on else None)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if origin(frame.f_code.co_filename) != USER:
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        """An exception was caught here if a line of the same frame runs next."""
        if event == "line" and self._in_flight:
            self._caught[self._in_flight] += 1
            self._latest = self._in_flight
        elif event == "exception" and self._latest and isinstance(argument[1].__context__, self._latest[0]):
            # Its handler raises another, as `__getattr__` does for a missing key.
            self._caught[self._latest] -= 1
            self._latest = None
        self._in_flight = None
        if event == "exception" and issubclass(argument[0], Exception) and argument[0] is not StopIteration:
            self._in_flight = argument[0], place(frame)
            self._messages[argument[0]] = f"{argument[0].__name__}: {argument[1]}"
        frame.f_trace_lines = self._in_flight is not None
        return self._on_event

    def _report(self, _stopped: bool) -> None:
        self._trace(False)
        if not allocator.in_use():
            # A forked helper, which has the job's optimizer and is not meant to use it.
            return
        only_evaluates = self._events[False] > 0 and not self._events[True]
        never_trained = self._has_optimizer and not (self._has_stepped or only_evaluates)
        for (kind, where), count in self._caught.most_common():
            # A job that does its work may use other exceptions to look things up.
            if count < _REPEATS or not (never_trained or issubclass(kind, RuntimeError)):
                continue
            error = self._messages[kind]
            if never_trained and channel.setting("trial") and not ending.ran_out():
                message = (
                    f"the job never made an optimizer step, and caught an exception at {where} again and "
                    f"again: {error}. Fix that, or let it be raised, and ask again"
                )
                channel.send("refusal", code="job-swallows-errors", message=message)
            channel.caveat("swallowed-exception", error=error, place=where, count=count)
            return
