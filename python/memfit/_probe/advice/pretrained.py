"""What the changes to a pretrained Transformers model share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from ..core.imports import when_imported
from ..core.patches import wrap_class_method
from .job import Job
from .offers import BaseSurvey, Change, line_here, users_name_for, weight_count

_Load = Callable[..., Any]


def around_loading(load: _Load) -> None:
    when_imported(
        "transformers.modeling_utils",
        lambda it: wrap_class_method(it.PreTrainedModel, "from_pretrained", load),
    )


class PretrainedSurvey(BaseSurvey):
    """Makes its offer at the first call of the largest language model that the script has loaded."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._offer: Change | None = None
        self._loaded: Callable[[], Any] = type(None)
        self._weights = 0
        self.loaded_at: Change = {}

        def load(original: _Load, *args: Any, **kwargs: Any) -> Any:
            model = original(*args, **kwargs)
            if getattr(model, "main_input_name", "") == "input_ids" and weight_count(model) > self._weights:
                self._loaded, self._weights, self.loaded_at = (
                    weakref.ref(model),
                    weight_count(model),
                    line_here(),
                )
            return model

        around_loading(load)

    def before_model(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        loaded, tokens = self._loaded(), args[0] if args else kwargs.get("input_ids")
        is_text = isinstance(tokens, torch.Tensor) and tokens.dim() == 2
        if is_text and self.loaded_at and any(part is loaded for part in model.modules()):
            trains = torch.is_grad_enabled() and model.training
            self.name = users_name_for(loaded).partition(".")[0]
            if trains or not self._offer:
                self._offer = self.offer_for(loaded, {**kwargs, "input_ids": tokens}, trains)
            if trains:
                self._loaded = type(None)

    def offer_for(self, model: Any, inputs: dict[str, Any], trains: bool) -> Change | None:
        raise NotImplementedError

    def offer(self) -> Change | None:
        return self._offer
