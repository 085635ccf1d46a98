"""Hooks the job's forward, backward and optimizer calls, and sums the run up when it ends."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import channel, ending, loaders, memory, trainers
from .growth import Growth
from .pool import trial
from .progress import Progress

_progress: Progress | None = None
_step_growth = Growth()
_thread = threading.local()


def progress() -> Progress:
    # Made on first use, since a warm parent installs the hooks before it knows its trials.
    global _progress
    if _progress is None:
        _progress = Progress(channel.setting("trial"))
    return _progress


def _forget_parents_progress() -> None:
    global _progress
    _progress = None


def install() -> None:
    ending.before_end(_send_summary)
    channel.on_connect(_forget_parents_progress)
    _hook_forward()
    _hook_backward()
    _hook_optimizers()
    loaders.install(progress)
    trainers.install(progress)
    memory.when_cuda_starts(_on_cuda_start)


def _on_cuda_start() -> None:
    current = progress()
    if channel.setting("trial"):
        if not channel.setting("explain"):
            memory.record_requests()
        memory.on_out_of_memory(
            lambda requested: ending.stop("out-of-memory", requested_bytes=requested, phase=current.phase)
        )


def _send_summary(stopped: bool) -> None:
    if not memory.in_use():
        return
    current = progress()
    _step_growth.warn("step")
    if memory.on_host():
        trial.say_what_is_outside()
    channel.send(
        "summary",
        peaks=memory.peaks(),
        coverage={
            "optimizer_steps": current.optimizer_steps,
            "saw_evaluation": current.saw_evaluation,
            "completed": not stopped and not current.was_cut,
        },
        horizon=current.horizon_for_later_trials(stopped),
        shapes_varied=current.shapes_varied,
        watches_out_of_memory=memory.watches_out_of_memory(),
    )
    memory.check_refusals()


def _shapes(value: Any, depth: int = 0) -> Iterator[tuple[int, ...]]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested:
            yield tuple(value.shape)
    elif depth < 3 and isinstance(value, (list, tuple, Mapping)):
        for item in list(value.values() if isinstance(value, Mapping) else value)[:16]:
            yield from _shapes(item, depth + 1)


def _hook_forward() -> None:
    # A global forward hook would move every call onto the slow path, which holds its inputs longer.
    call: Any = torch.nn.Module._call_impl

    @functools.wraps(call)
    def _call_impl(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(_thread, "inside_model", False):
            return call(self, *args, **kwargs)
        _before_forward(self, args, kwargs)
        _thread.inside_model = True
        try:
            return call(self, *args, **kwargs)
        finally:
            _thread.inside_model = False

    torch.nn.Module._call_impl = _call_impl  # type: ignore[method-assign]


def _before_forward(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Losses, metrics and data transforms are modules too, and recomputation is part of backward.
    if next(module.parameters(), None) is None or torch._C._current_graph_task_id() != -1:
        return
    memory.check_refusals()
    current = progress()
    if current.is_inference_loop():
        has_cache = kwargs.get("past_key_values") is not None
        current.pile_up.on_call(id(module), memory.live_bytes(), memory.bytes_ever_requested(), has_cache)
        current.note_peak(memory.peak_bytes())
        if not loaders.is_iterating() and current.seen_enough_inference():
            current.pile_up.warn()
            _stop_in_loop()
    shapes = tuple(_shapes((args, kwargs)))
    current.on_forward(id(module), module.training, torch.is_grad_enabled(), shapes)
    if current.is_exploring() and not torch.is_grad_enabled() and not loaders.is_iterating():
        current.note_peak(memory.peak_bytes())
        if current.explored_in_vain():
            _stop_in_loop()


def _stop_in_loop() -> None:
    channel.caveat(
        "stopped-early",
        "The job was stopped once its calls of the model had needed no more for a while, so what it does "
        "after its inference loop was not seen. --steps all runs it to its end.",
    )
    ending.stop()


def _hook_backward() -> None:
    autograd = vars(sys.modules["torch.autograd"])
    run_backward = autograd["_engine_run_backward"]

    @functools.wraps(run_backward)
    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpoints run a backward inside the backward.
        if torch._C._current_graph_task_id() == -1 and not torch.compiler.is_compiling():
            memory.check_refusals()
            current = progress()
            if current.seen_enough_training(evaluation_may_follow=False):
                ending.stop()
            current.on_backward()
        return run_backward(*args, **kwargs)

    autograd["_engine_run_backward"] = _engine_run_backward


def _hook_optimizers() -> None:
    construct = torch.optim.Optimizer.__init__

    @functools.wraps(construct)
    def __init__(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        progress().has_optimizer = True
        construct(self, *args, **kwargs)

    def before_step(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            progress().phase = "the optimizer step"

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        memory.check_refusals()
        current = progress()
        steps_before = current.optimizer_steps
        current.on_optimizer_step(id(optimizer))
        if current.steps_wanted is not None and current.optimizer_steps > steps_before:
            _step_growth.add(memory.live_bytes())
            current.note_peak(memory.peak_bytes())
        if current.seen_enough_training(evaluation_may_follow=True):
            ending.stop()

    torch.optim.Optimizer.__init__ = __init__  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
