"""Tells a recorder of module calls, backward passes, optimizer steps, saves and loads."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .patches import Patches

if TYPE_CHECKING:
    from .recorder import Recorder


def install(recorder: Recorder, patches: Patches) -> None:
    def is_off() -> bool:
        return torch.compiler.is_compiling() or not recorder.is_running

    # A global forward hook would move every call onto the slow path, which holds its inputs longer.
    call: Any = torch.nn.Module._call_impl

    @functools.wraps(call)
    def _call_impl(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_off():
            return call(self, *args, **kwargs)
        outer = recorder.enter_module(self, args, kwargs)
        try:
            return call(self, *args, **kwargs)
        finally:
            recorder.leave_module(outer)

    autograd: Any = sys.modules["torch.autograd"]
    run_backward = autograd._engine_run_backward

    @functools.wraps(run_backward)
    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        if is_off():
            return run_backward(*args, **kwargs)
        recorder.enter_backward()
        try:
            return run_backward(*args, **kwargs)
        finally:
            recorder.leave_backward()

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not is_off():
            recorder.enter_step(optimizer)

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not is_off():
            recorder.leave_step(optimizer)

    # torch.save reads a CPU storage with no operator. Every storage passes through these two.
    location_tag: Any = torch.serialization.location_tag
    restore_location: Any = torch.serialization.default_restore_location

    def tag_saved(storage: Any) -> Any:
        recorder.note_saved(storage)
        return location_tag(storage)

    def restore_loaded(*args: Any, **kwargs: Any) -> Any:
        storage = restore_location(*args, **kwargs)
        recorder.note_loaded(storage)
        return storage

    patches.set(torch.nn.Module, "_call_impl", _call_impl)
    patches.set(autograd, "_engine_run_backward", _engine_run_backward)
    patches.set(torch.serialization, "location_tag", tag_saved)
    patches.set(torch.serialization, "default_restore_location", restore_loaded)
    patches.on_undo(register_optimizer_step_pre_hook(before_step).remove)
    # First in line, since a later hook may end the job.
    handle: Any = register_optimizer_step_post_hook(after_step)
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)
    patches.on_undo(handle.remove)
