from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import lora
from .offers import Change, is_at, needing
from .pretrained import PretrainedSurvey, around_loading

_SETTINGS = """\
from transformers import BitsAndBytesConfig
four_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{dtype}"
)"""


class Survey(PretrainedSurvey):
    def offer_for(self, model: Any, inputs: dict[str, Any], trains: bool) -> Change | None:
        if getattr(model, "is_quantized", False):
            return None
        dtype = str(model.dtype).removeprefix("torch.")
        code = _SETTINGS.format(dtype=dtype) + "\nfrom_pretrained(..., quantization_config=four_bits)"
        offer = {"code": code, "target": dtype, **self.loaded_at, **needing("bitsandbytes", "bitsandbytes")}
        if not (trains and lora.trains_most_weights(model)):
            return offer
        # Quantised weights cannot be trained.
        adapters = {"code": f"{code}\n{lora.CODE.format(name=self.name)}", "name": self.name}
        return {
            **offer,
            **adapters,
            "numerics": "only LoRA's adapters are trained",
            **needing("peft", "peft"),
        }


def apply(change: Change) -> None:
    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not is_at(change):
            return original(*args, **kwargs)
        names: dict[str, Any] = {}
        exec(_SETTINGS.format(dtype=change["target"]), names)
        model = original(*args, **{**kwargs, "quantization_config": names["four_bits"]})
        return lora.with_adapters(model) if change["name"] else model

    around_loading(load)
