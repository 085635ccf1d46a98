"""What the surveys and the changes share."""

from __future__ import annotations

import importlib.util
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module, ModuleDict, ModuleList

from .. import events
from ..core.users_code import USER, frames

if TYPE_CHECKING:
    from .job import Job

Change = dict[str, Any]
# Blocks within stages hold nearly all that the stages do, and recomputing them saves more.
_NEARLY_ALL = 0.8


def line_here() -> Change:
    """The user's line that is running."""
    frame = next(frames(USER), None)
    return {"file": os.path.abspath(frame.f_code.co_filename), "line": frame.f_lineno} if frame else {}


def is_at(change: Change) -> bool:
    return line_here() == {"file": change["file"], "line": change["line"]}


def here(code: str, target: str = "", **more: Any) -> Change:
    """An offer of `code`, at that line."""
    return {"code": code, "target": target, **more, **line_here()}


def needing(package: str, module: str) -> Change:
    return {} if importlib.util.find_spec(module) else {"needs": package}


def in_degrees(offers: list[Change]) -> Change | None:
    """Mildest first. The strongest is tried, and a plan then eases it."""
    return {**offers[-1], "milder": offers[:-1]} if offers else None


def weight_count(module: Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def repeated_block(model: Module) -> str | None:
    """The class that occurs most often, among those whose instances hold most of the weights."""
    instances = defaultdict(list)
    for module in list(model.modules())[1:]:
        if not isinstance(module, (ModuleList, ModuleDict)) and next(module.children(), None) is not None:
            instances[type(module).__name__].append(module)
    repeated = {name: modules for name, modules in instances.items() if len(modules) > 1}
    if len(repeated) > 1:
        repeated.pop("Sequential", None)
    weights = {name: weight_count(ModuleList(modules)) for name, modules in repeated.items()}
    most = max(weights.values(), default=0)
    names = [name for name in repeated if most and weights[name] >= most * _NEARLY_ALL]
    return max(names, key=lambda name: (len(repeated[name]), weights[name]), default=None)


def users_name_for(model: Module) -> str:
    """A variable, or else a part of one, as the network of a Lightning module is."""
    variables = [it for frame in frames(USER) for it in {**frame.f_globals, **frame.f_locals}.items()]
    owners = [(name, it) for name, it in variables if issubclass(type(it), Module) and name.isidentifier()]
    paths = [
        f"{name}.{path}".rstrip(".")
        for name, owner in owners
        for path, part in owner.named_modules()
        if part is model and name != "self" and all(map(str.isidentifier, filter(None, path.split("."))))
    ]
    return min(paths, key=lambda path: path.count("."), default="model")


def _unwrapped(model: Module) -> Module:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


class BaseSurvey(events.Listener):
    def __init__(self, job: Job) -> None:
        self.job = job

    def offer(self) -> Change | None:
        raise NotImplementedError


class ModelSurvey(BaseSurvey):
    """Offers a change for the largest model that trains."""

    is_there_already = False
    also_for_inference = False
    _largest = 0
    _offer: Change | None = None

    def before_model(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trains = model.training and torch.is_grad_enabled()
        if (trains or self.also_for_inference) and weight_count(model) > self._largest:
            self._largest, self._offer = weight_count(model), self.offer_for(_unwrapped(model))

    def offer_for(self, model: Module) -> Change | None:
        raise NotImplementedError

    def offer(self) -> Change | None:
        return None if self.is_there_already else self._offer


def for_model(model: Module, code: str, **more: Any) -> Change:
    """An offer for `run_on_model`. `code` has MODEL for the user's name of it."""
    name = users_name_for(model)
    return here(code.replace("MODEL", name), type(model).__name__, name=name, **more)


def run_on_model(change: Change) -> None:
    """Runs the printed code itself, before the model's first call."""
    seen: weakref.WeakSet[Module] = weakref.WeakSet()

    class RunAdvisedCode(events.Listener):
        def before_model(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if model in seen:
                return
            seen.add(model)
            # It may lie within a wrapper, such as DDP's or PEFT's.
            owner: Any = next((it for it in model.modules() if type(it).__name__ == change["target"]), None)
            if owner is not None and (owner is model or owner not in seen):
                seen.add(owner)
                for name in reversed(change["name"].split(".")):
                    owner = SimpleNamespace(**{name: owner})
                exec(change["code"], {"torch": torch, **vars(owner)})

    events.subscribe(RunAdvisedCode())


def around_forward(make_context: Callable[[], AbstractContextManager[Any]]) -> None:
    """From a training step's first forward call to its backward pass, which takes in the loss."""

    class Around(events.Listener):
        _context: Any = None

        def before_model(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._context is None and model.training and torch.is_grad_enabled():
                self._context = make_context()
                self._context.__enter__()

        def before_backward(self, is_nested: bool) -> None:
            context, self._context = self._context, None
            if context is not None:
                context.__exit__(None, None, None)

    events.subscribe(Around())
