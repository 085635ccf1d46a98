"""What else a long run repeats, which costs time and no memory that its real steps have not shown."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import channel
from ..core.patches import wrap
from ..core.stepping_aside import stepping_aside
from ..core.users_code import USER, origin
from ..values import memory

# A checkpoint's smaller tensors hold counts and the like, which the job may read back.
_LEAST_BYTES_TO_LEAVE_OUT = 1 << 16
_MOST_PAUSES = 2


def install(follower: Any, after_clearing: Callable[[], None]) -> None:
    stepped: set[int] = set()
    slept_at = [0, 0]

    def is_idle(scaler: Any) -> bool:
        return follower.is_skipping and scaler._enabled and not scaler._per_optimizer_states

    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        return (
            outputs
            if follower.is_skipping and getattr(scaler, "_scale", None) is not None
            else original(scaler, outputs)
        )

    def unscale(original: Any, scaler: Any, optimizer: Any) -> None:
        if not is_idle(scaler):
            original(scaler, optimizer)

    def step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_idle(scaler):
            return original(scaler, optimizer, *args, **kwargs)
        stepped.add(id(scaler))
        return optimizer.step(*args, **kwargs)

    def update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        if id(scaler) not in stepped or scaler._per_optimizer_states:
            original(scaler, *args, **kwargs)
        stepped.discard(id(scaler))

    def total_norm(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if follower.is_skipping and isinstance(tensors, list) and tensors and type(tensors[0]) is Tensor:
            return tensors[0].new_ones(())
        return original(tensors, *args, **kwargs)

    def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
        return None if follower.is_skipping else original(*args, **kwargs)

    def clear(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            after_clearing()

    def sleep(original: Any, seconds: float) -> None:
        # Sleep after sleep with no step between is a wait for something else, such as a thread or a child.
        slept_at[:] = follower.events, slept_at[1] + 1 if slept_at[0] == follower.events else 0
        is_pause = (
            follower.events
            and slept_at[1] < _MOST_PAUSES
            and origin(sys._getframe(2).f_code.co_filename) == USER
        )
        original(
            min(seconds, 0.0001) if is_pause and threading.current_thread().name == "MainThread" else seconds
        )

    def save(original: Any, value: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
        if not (follower.events and hasattr(archive, "write_record_metadata")):
            return original(value, archive, *args, **kwargs)
        channel.send_once("shortcut", what="skips")
        undo = wrap(torch.UntypedStorage, "cpu", _stay_on_the_card)
        try:
            return original(value, _HollowArchive(archive), *args, **kwargs)
        finally:
            undo()

    wrap(time, "sleep", sleep)
    with stepping_aside("torch", "shortens skipped steps"):
        for name, around in (("scale", scale), ("unscale_", unscale), ("step", step), ("update", update)):
            wrap(torch.amp.GradScaler, name, around)
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            wrap(owner, "zero_grad", clear)
        wrap(torch.serialization, "_save", save)
        if hasattr(torch.nn.utils.clip_grad, "_get_total_norm"):
            wrap(torch.nn.utils.clip_grad, "_get_total_norm", total_norm)
            wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", clip)


def _stay_on_the_card(original: Any, storage: Any) -> Any:
    is_guess = storage.nbytes() >= _LEAST_BYTES_TO_LEAVE_OUT and not memory.is_known(storage.data_ptr())
    return storage if is_guess else original(storage)


class _HollowArchive:
    """Leaves room in a checkpoint for guessed tensors, and writes nothing there. They read back as zeros."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and data.device.type == "cuda":
            self._archive.write_record_metadata(name, size)
        else:
            self._archive.write_record(name, data, size)
