"""Turns what the job does into events for `Pace`, and runs or skips each call as it decides."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from .. import allocator, events
from ..core import channel
from ..core.users_code import stack_key
from ..outline import Outline
from ..trial.progress import Progress
from . import bounds, ghosts
from .course import Course
from .kinds import Kind, Kinds
from .models import Model
from .pace import Event

_C: Any = torch._C
_set_frame_compiler = _C._dynamo.eval_frame.set_eval_frame
_MODULES_PER_UNIT = 20


class Follower(events.Listener):
    def __init__(self, course: Course, progress: Progress) -> None:
        self._course, self._pace, self._progress = course, course.pace, progress
        self._kinds = Kinds(progress)
        self._models: weakref.WeakKeyDictionary[Module, Model] = weakref.WeakKeyDictionary()
        self._models_made = 0
        self._with_graph: weakref.WeakSet[Module] = weakref.WeakSet()
        self._thread: int | None = None
        course.correction = self.correction
        self._is_single_threaded = False
        self._devices = [0]
        # The allocator's counts as the last event ended.
        self._ever = self._allocations = 0
        self._live = self._ever_before_step = 0

    def is_skipping(self) -> bool:
        return not self._pace.is_awake

    def correction(self) -> int:
        """What to add to the memory in use, for what it would be if nothing had been skipped."""
        missing = sum(ghost.template.saved_bytes - ghost.input_bytes for ghost in ghosts.waiting())
        return missing - sum(model.idle_spare_bytes() for model in self._models.values())

    def call_model(
        self, model: Module, run: events.Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # In a compiled function's eager stretches, torch.compile would try to compile the probe.
        compiler = _set_frame_compiler(None)
        try:
            call = self._begin_call(model, run, args, kwargs, is_compiled=bool(compiler))
            if isinstance(call, list):
                return call.pop()
        finally:
            _set_frame_compiler(compiler)
        output = run(model, *args, **kwargs)
        if call is not None:
            _set_frame_compiler(None)
            try:
                self._learn(model, *call, (args, kwargs), output)
            finally:
                _set_frame_compiler(compiler)
        return output

    def _begin_call(
        self, root: Module, run: events.Run, args: Any, kwargs: Any, is_compiled: bool
    ) -> list[Any] | tuple[Kind, tuple[int, ...], allocator.Reading] | None:
        """A skipped call's output in a list, or what `_learn` needs, or None for a call left alone."""
        if not self._is_followed() or type(root).__hash__ is None:
            return None
        model = self._models.get(root) or self._adopt(root)
        state, weights = model.state(root)
        if not weights or (weights[0].is_cpu and all(weight.is_cpu for weight in weights)):
            self._course.charge_aside(model.size * bounds.CALL)
            return None
        outline = Outline((args, kwargs))
        sizes = tuple(outline.sizes.values())
        kind = self._kinds.of_call(root, model, state, weights, outline, stack_key())
        template = None if is_compiled else kind.templates.find(sizes)
        kind.note_inputs(outline)
        reading = self._decide(kind, sizes, is_call=True, can_skip=template is not None)
        self._course.charge(model.size if self._pace.is_awake else model.size / _MODULES_PER_UNIT)
        if template is None or self._pace.is_awake:
            return kind, sizes, reading
        for count in kind.counters:
            count()
        self._ever += template.card_bytes
        return [ghosts.Ghost(model, template, (root, run, args, kwargs)).output(outline.tensors)]

    def _learn(
        self,
        root: Module,
        kind: Kind,
        sizes: tuple[int, ...],
        before: allocator.Reading,
        inputs: Any,
        output: Any,
    ) -> None:
        after = self._read()
        self._ever = after.ever
        if tuple(Outline(inputs).sizes.values()) != sizes:
            # It fills a cache that it was given.
            kind.templates.are_possible = False
        kind.counters = self._models[root].counters()
        kind.note_work(sizes, after.ever - before.ever)
        self._course.has_uneven_calls |= kind.is_uneven
        kind.templates.learn(sizes, output, after.live - before.live)
        if torch.is_grad_enabled():
            self._with_graph.add(root)

    def before_backward(self, is_nested: bool) -> None:
        if not is_nested and self._is_followed():
            self._decide(self._kinds.of_backward(stack_key()), (), is_call=False, can_skip=True)
            if not self._pace.is_awake and _C._is_multithreading_enabled():
                # Handing so small a graph to the card's thread takes longer than running it.
                _C._set_multithreading_enabled(False)
                self._is_single_threaded = True

    def after_backward(self, is_nested: bool) -> None:
        if not is_nested and self._thread == threading.get_ident():
            if self._is_single_threaded:
                _C._set_multithreading_enabled(True)
                self._is_single_threaded = False
            self._ever = self._read().ever
            for root in self._with_graph if self._pace.is_awake else ():
                ghosts.keep_gradients(self._models[root], self._pace.is_drowsy)
            self._with_graph.clear()

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._pace.is_awake and allocator.in_use():
            self._ever_before_step = self._read().ever

    def skips_step(self, optimizer: Optimizer) -> bool:
        # Others may do something large once in a thousand steps, by a count of their own.
        is_known = type(optimizer).__module__.startswith("torch.optim.") and _has_no_loop(optimizer)
        if self._pace.is_awake or (is_known and not self._pace.runs_update(_key(optimizer))):
            return not self._pace.is_awake
        self._ever_before_step = self._read().ever
        self._course.charge_aside(sum(len(group["params"]) for group in optimizer.param_groups))
        return False

    def after_step(self, optimizer: Optimizer, is_new_step: bool) -> None:
        self._pace.note_step(_key(optimizer))
        self._progress.skipped_steps += is_new_step and not self._pace.is_awake
        if self._ever_before_step:
            # What a step takes is no part of what the job's own lines do around it.
            self._ever += self._read().ever - max(self._ever_before_step, self._ever)
            self._ever_before_step = 0

    def _is_followed(self) -> bool:
        if not allocator.in_use():
            return False
        self._thread = self._thread or threading.get_ident()
        if self._thread != threading.get_ident():
            self._course.charge_aside(bounds.CALL * 10)
        return self._thread == threading.get_ident()

    def _adopt(self, root: Module) -> Model:
        self._models_made += 1
        model = self._models[root] = Model(root, self._models_made, self._progress.steps)
        return model

    def _read(self) -> allocator.Reading:
        if self._pace.is_awake and len(allocator.devices()) > 1:
            self._devices = [device for device in allocator.devices() if allocator.read([device]).ever]
        return allocator.read(self._devices)

    def _decide(self, kind: Kind, sizes: tuple[int, ...], is_call: bool, can_skip: bool) -> allocator.Reading:
        course, pace = self._course, self._pace
        reading, waiting = self._read(), ghosts.waiting()
        course.charge(max(reading.allocations - self._allocations, 0) + bounds.CALL * is_call)
        course.see(reading)
        if is_call:
            self._live = course.live(kind, reading.live + self.correction())
        stretch, was_awake = max(reading.ever - self._ever, 0), not self._progress.is_skipping
        event = Event(
            kind.number, sizes, stretch, self._live, reading.layout, is_call, can_skip, kind.is_fickle
        )
        course.decide(kind, event)
        if pace.is_awake:
            self._progress.woke_at = self._progress.woke_at if was_awake else reading.allocations
            for model in self._models.values() if is_call or waiting else ():
                model.drop_spares()
            for ghost in waiting:
                ghost.make_real()
        elif was_awake:
            channel.send_once("shortcut", what="skips")
        if pace.is_awake or course.ballast.bytes:
            reading = self._read()
        self._ever, self._allocations = reading.ever, reading.allocations
        return reading


def _key(optimizer: Optimizer) -> Hashable:
    return id(optimizer), len(optimizer.param_groups)


def _has_no_loop(optimizer: Optimizer) -> bool:
    """L-BFGS builds up a history, step by step."""
    return not isinstance(optimizer, torch.optim.LBFGS)
