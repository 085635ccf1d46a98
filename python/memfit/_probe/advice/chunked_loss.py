from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.patches import wrap
from .job import Job
from .offers import BaseSurvey, Change, for_model, here, is_at, run_on_model
from .options import users_own_call

# With fewer classes, the logits are small beside what made them.
_LEAST_CLASSES = 4096
_CHUNKED = """\
def chunked_cross_entropy(logits, labels, ignore_index=-100, count=None):
    from torch.utils.checkpoint import checkpoint

    def summed(logits, labels):
        cross_entropy = torch.nn.functional.cross_entropy
        return cross_entropy(logits.float(), labels, ignore_index=ignore_index, reduction="sum")

    parts = zip(logits.chunk(16), labels.chunk(16))
    total = sum(checkpoint(summed, *part, use_reentrant=False) for part in parts)
    return total / ((labels != ignore_index).sum() if count is None else count)
"""
_OF_A_LANGUAGE_MODEL = """
def next_token_loss(logits, labels, num_items_in_batch=None, **_):
    shifted = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100)
    return chunked_cross_entropy(logits.flatten(0, -2), shifted.flatten(), count=num_items_in_batch)

MODEL.loss_function = next_token_loss"""


def _is_plain(logits: Tensor, labels: Tensor, weight: Any = None, *_: Any, **options: Any) -> bool:
    has_extras = (
        weight is not None or options.get("label_smoothing") or options.get("reduction", "mean") != "mean"
    )
    return logits.dim() == 2 and logits.requires_grad and not labels.is_floating_point() and not has_extras


class Survey(BaseSurvey):
    """Also serves the fused loss."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._model: Module | None = None
        self._offer: Change | None = None

        def notice(
            original: Callable[..., Any], input: Tensor, target: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            if self._offer is None and input.requires_grad and input.shape[-1] >= _LEAST_CLASSES:
                self._offer = self.offer_for(self._model, _is_plain(input, target, *args, **kwargs))
            return original(input, target, *args, **kwargs)

        wrap(torch.nn.functional, "cross_entropy", notice)

    def enter_module(self, module: Module) -> None:
        if type(module).__name__.endswith(("ForCausalLM", "LMHeadModel")) and hasattr(
            type(module), "loss_function"
        ):
            self._model = module

    def after_model(self, model: Module) -> None:
        self._model = None

    def offer_for(self, language_model: Module | None, is_plain: bool) -> Change | None:
        if is_plain and users_own_call():
            return here(_CHUNKED.rstrip(), place="Define this, and call it in place of the cross-entropy")
        return None if language_model is None else for_model(language_model, _CHUNKED + _OF_A_LANGUAGE_MODEL)

    def offer(self) -> Change | None:
        return self._offer


def apply(change: Change) -> None:
    if change["target"]:
        return run_on_model(change)
    defined: dict[str, Any] = {"torch": torch}
    exec(change["code"], defined)

    def chunk(original: Callable[..., Any], input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_at(change) or not _is_plain(input, target, *args, **kwargs):
            return original(input, target, *args, **kwargs)
        return defined["chunked_cross_entropy"](input, target, kwargs.get("ignore_index", -100))

    wrap(torch.nn.functional, "cross_entropy", chunk)
