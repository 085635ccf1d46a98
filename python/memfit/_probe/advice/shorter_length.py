from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.nn import Module

from .. import events
from .offers import Change, in_degrees
from .pretrained import PretrainedSurvey

_SHORTEST = 128


class Survey(PretrainedSurvey):
    def offer_for(self, model: Any, inputs: dict[str, Any], trains: bool) -> Change | None:
        # It is what TRL cuts or packs to.
        limit = getattr(self.job.settings, "max_length", None)
        length = limit or inputs["input_ids"].shape[1]
        lengths = [it for it in (length * 3 // 4, length // 2) if it >= _SHORTEST and trains]
        return in_degrees([{"kind": "shorter-length", **self._to(it, bool(limit))} for it in lengths])

    def _to(self, length: int, is_option: bool) -> Change:
        plain = {"code": f"tokenizer(..., truncation=True, max_length={length})", "target": str(length)}
        return self.job.option(max_length=length) if is_option else plain


def apply(change: Change) -> None:
    hooked: weakref.WeakSet[Module] = weakref.WeakSet()

    def cut(value: Any) -> Any:
        is_text = isinstance(value, Tensor) and value.dim() == 2 and not value.is_floating_point()
        return value[:, : int(change["target"])].contiguous() if is_text else value

    def shorten(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(map(cut, args)), {name: cut(value) for name, value in kwargs.items()}

    class Shorten(events.Listener):
        def before_model(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if model.training and model not in hooked:
                hooked.add(model)
                model.register_forward_pre_hook(shorten, with_kwargs=True)

    events.subscribe(Shorten())
