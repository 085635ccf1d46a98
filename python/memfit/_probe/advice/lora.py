from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .offers import Change, is_at, needing
from .pretrained import PretrainedSurvey, around_loading

CODE = """\
from peft import LoraConfig, get_peft_model
{name} = get_peft_model({name}, LoraConfig(r=16, target_modules="all-linear"))"""


def trains_most_weights(model: Any) -> bool:
    return sum(it.numel() if it.requires_grad else -it.numel() for it in model.parameters()) > 0


def with_adapters(model: Any) -> Any:
    names = {"model": model}
    exec(CODE.format(name="model"), names)
    return names["model"]


class Survey(PretrainedSurvey):
    def offer_for(self, model: Any, inputs: dict[str, Any], trains: bool) -> Change | None:
        if not (trains and trains_most_weights(model)):
            return None
        return {
            "code": CODE.format(name=self.name),
            "target": "",
            **self.loaded_at,
            **needing("peft", "peft"),
        }


def apply(change: Change) -> None:
    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model = original(*args, **kwargs)
        return with_adapters(model) if is_at(change) else model

    around_loading(load)
