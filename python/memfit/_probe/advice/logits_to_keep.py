from __future__ import annotations

import inspect
from typing import Any

from torch.nn import Module

from .. import events
from .offers import Change, here, is_at
from .options import users_own_call
from .pretrained import PretrainedSurvey


class Survey(PretrainedSurvey):
    def offer_for(self, model: Any, inputs: dict[str, Any], trains: bool) -> Change | None:
        needs_all = trains or inputs.get("labels") is not None or inputs["input_ids"].shape[1] == 1
        has_choice = "logits_to_keep" in set(inspect.signature(model.forward).parameters) - set(inputs)
        return (
            here(f"{self.name}(..., logits_to_keep=1)")
            if has_choice and not needs_all and users_own_call()
            else None
        )


def apply(change: Change) -> None:
    class KeepLast(events.Listener):
        def before_model(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_at(change):
                kwargs["logits_to_keep"] = 1

    events.subscribe(KeepLast())
