"""Sorts calls and backward passes into kinds: those that need the same, given inputs of the same sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.nn import Module

from ..outline import Outline
from ..trial.progress import Progress
from . import ghosts, reasons
from .models import Model
from .templates import Templates

# What first comes after this many steps is worth a word.
_USUAL_STEPS = 2


class Kind:
    def __init__(self, number: int, reason: str | None, has_graph: bool) -> None:
        self.number, self.reason, self.has_graph = number, reason, has_graph
        self.templates = Templates()
        # What each call adds to the whole numbers of its model.
        self.counters: list[Callable[[], None]] = []
        self.shape: tuple[int, ...] | None = None
        self.shape_has_grown = False
        self._first_size = 0
        self._work: dict[tuple[int, ...], list[int]] = {}
        self.is_uneven = False

    @property
    def is_fickle(self) -> bool:
        return self.is_uneven or bool(self.counters)

    def note_inputs(self, outline: Outline) -> None:
        largest = max(outline.tensors, key=Tensor.numel, default=None)
        if largest is not None and not largest.is_nested:
            self.shape = tuple(largest.shape)
            self._first_size = self._first_size or largest.numel()
            self.shape_has_grown = largest.numel() > self._first_size

    def note_work(self, sizes: tuple[int, ...], requested_bytes: int) -> None:
        """The first calls also make workspaces and caches. A later one that differs took another path."""
        history = self._work.setdefault(sizes, [])
        history[2:] = [*history[2:][-1:], requested_bytes]
        self.is_uneven |= len(history) > 3 and history[-1] != history[-2]


class Kinds:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._kinds: dict[Hashable, Kind] = {}
        # By model: which weights it first trained, and what has been said of each state since.
        self._first_trained: dict[int, bytes] = {}
        self._reasons: dict[tuple[int, bytes], str | None] = {}
        self._places: set[int] = set()

    def of_call(
        self, root: Module, model: Model, state: int, weights: list[Tensor], inputs: Outline, stack: int
    ) -> Kind:
        graph = torch.is_grad_enabled()
        has_gradients = (
            bool(model.graded) and max(model.graded) < len(weights) and _has(weights[max(model.graded)])
        )
        modes = (graph, torch.is_inference_mode_enabled(), ghosts.autocast_state(), has_gradients)
        key = (model.number, state, stack, modes, *inputs.traits.items(), len(inputs.sizes))
        if key not in self._kinds:
            is_training = graph and root.training
            reason = self._reason_of_training(root, model, weights, stack) if is_training else None
            self._kinds[key] = Kind(len(self._kinds), reason, graph)
        return self._kinds[key]

    def of_backward(self, stack: int) -> Kind:
        if stack not in self._kinds:
            self._kinds[stack] = Kind(len(self._kinds), self._if_late("in a backward pass", stack), True)
        return self._kinds[stack]

    def _reason_of_training(
        self, root: Module, model: Model, weights: list[Tensor], stack: int
    ) -> str | None:
        trained = bytes(weight.requires_grad for weight in weights)
        first = self._first_trained.setdefault(model.number, trained)
        if (model.number, trained) not in self._reasons:
            self._reasons[model.number, trained] = reasons.unfrozen(root, weights, first)
        is_late = model.first_step > _USUAL_STEPS
        of_model = f"with a model that first runs after step {model.first_step:,}" if is_late else None
        of_place = self._if_late("in a call", stack)
        return self._reasons[model.number, trained] or of_model or of_place

    def _if_late(self, what: str, stack: int) -> str | None:
        is_new = stack not in self._places
        self._places.add(stack)
        step = self._progress.step_under_way
        return f"{what} that first comes at step {step:,}" if is_new and step > _USUAL_STEPS + 1 else None


def _has(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None
