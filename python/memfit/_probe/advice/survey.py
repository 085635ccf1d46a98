"""Watches a short run, and lists the changes that the script does not have yet in `changes.json`."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from typing import Any

import torch

from .. import channel, ending
from . import hooks

FUSABLE = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)
# Blocks within stages hold nearly all that the stages do, and recomputing them saves more.
_NEARLY_ALL = 0.8


def start() -> None:
    survey = _Survey()
    hooks.around_models(survey.on_model_call)
    survey.watch_autocast()
    survey.watch_optimizers()
    ending.before_end(lambda _stopped: survey.save())


class _Survey:
    def __init__(self) -> None:
        self._largest_weights = 0
        self._model_changes: list[dict[str, Any]] = []
        self._optimizer_changes: list[dict[str, Any]] = []
        self._autocasts = False
        self._recomputes = False

    def on_model_call(self, model: torch.nn.Module) -> None:
        if hooks.in_backward():
            self._recomputes = True
            return
        weights = _weight_count(model)
        if weights > self._largest_weights and model.training and torch.is_grad_enabled():
            self._largest_weights = weights
            self._model_changes = [*_autocast(model), *_checkpointing(model)]

    def watch_autocast(self) -> None:
        enter: Any = torch.autocast.__enter__

        @functools.wraps(enter)
        def __enter__(context: Any) -> Any:
            self._autocasts |= context._enabled and context.device == "cuda"
            return enter(context)

        torch.autocast.__enter__ = __enter__  # type: ignore[method-assign]

    def watch_optimizers(self) -> None:
        construct = torch.optim.Optimizer.__init__

        @functools.wraps(construct)
        def __init__(optimizer: Any, params: Any, defaults: dict[str, Any]) -> None:
            construct(optimizer, params, defaults)
            if type(optimizer) in FUSABLE and not defaults.get("fused"):
                line = f"torch.optim.{type(optimizer).__name__}(..., fused=True)"
                self._optimizer_changes = [_change("fused-optimizer", line)]

        torch.optim.Optimizer.__init__ = __init__  # type: ignore[method-assign, assignment]

    def save(self) -> None:
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        already = {"bf16-autocast": self._autocasts, "activation-checkpointing": self._recomputes}
        changes = [*_expandable_segments(), *self._optimizer_changes, *self._model_changes]
        with open(channel.path("changes.json"), "w", encoding="utf-8") as file:
            json.dump([change for change in changes if not already.get(change["kind"])], file)


def _change(kind: str, code: str, **more: str) -> dict[str, Any]:
    frame = next(hooks.user_frames(), None)
    place = {"file": frame.f_code.co_filename, "line": frame.f_lineno} if frame else {}
    return {"kind": kind, "code": code, **place, **more}


def _weight_count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _expandable_segments() -> list[dict[str, Any]]:
    cuda: Any = torch.cuda
    segments = cuda.memory_snapshot() if cuda.get_allocator_backend() == "native" else None
    if segments is None or any(segment["is_expandable"] for segment in segments):
        return []
    variable = "PYTORCH_CUDA_ALLOC_CONF"
    if variable not in os.environ and "PYTORCH_ALLOC_CONF" in os.environ:
        variable = "PYTORCH_ALLOC_CONF"
    kept = [part for part in os.environ.get(variable, "").split(",") if part and "expandable" not in part]
    value = ",".join([*kept, "expandable_segments:True"])
    return [{"kind": "expandable-segments", "code": f"export {variable}={value}", "target": value}]


def _autocast(model: torch.nn.Module) -> list[dict[str, Any]]:
    largest = max(model.parameters(), key=lambda weight: weight.numel())
    if not largest.is_cuda or largest.dtype != torch.float32 or torch.cuda.get_device_capability() < (8, 0):
        return []
    return [_change("bf16-autocast", 'with torch.autocast("cuda", dtype=torch.bfloat16):')]


def _checkpointing(model: torch.nn.Module) -> list[dict[str, Any]]:
    name = _users_name_for(model)
    if getattr(model, "supports_gradient_checkpointing", False) and hasattr(
        model, "gradient_checkpointing_enable"
    ):
        code = f'{name}.gradient_checkpointing_enable({{"use_reentrant": False}})'
    elif block := _repeated_block(model):
        code = (
            "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import "
            "apply_activation_checkpointing\n"
            f'apply_activation_checkpointing({name}, check_fn=lambda m: type(m).__name__ == "{block}")'
        )
    else:
        return []
    return [_change("activation-checkpointing", code, target=type(model).__name__, name=name)]


def _repeated_block(model: torch.nn.Module) -> str | None:
    """The class that occurs most often, among those whose instances hold most of the weights."""
    instances = defaultdict(list)
    for module in list(model.modules())[1:]:
        if not isinstance(module, _CONTAINERS) and next(module.children(), None) is not None:
            instances[type(module).__name__].append(module)
    repeated = {name: modules for name, modules in instances.items() if len(modules) > 1}
    if len(repeated) > 1:
        repeated.pop("Sequential", None)
    weights = {name: _weight_count(torch.nn.ModuleList(modules)) for name, modules in repeated.items()}
    most = max(weights.values(), default=0)
    names = [name for name in repeated if most and weights[name] >= most * _NEARLY_ALL]
    return max(names, key=lambda name: (len(repeated[name]), weights[name]), default=None)


def _users_name_for(model: torch.nn.Module) -> str:
    for frame in hooks.user_frames():
        for name, value in {**frame.f_globals, **frame.f_locals}.items():
            if value is model and name.isidentifier() and name != "self":
                return name
    return "model"
