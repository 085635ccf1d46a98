from __future__ import annotations

import contextlib
import importlib
import sys

from torch.nn import Module

from . import chunked_loss
from .offers import Change, for_model, needing, run_on_model

apply = run_on_model


class Survey(chunked_loss.Survey):
    def offer_for(self, language_model: Module | None, is_plain: bool) -> Change | None:
        # From version 1 on, TRL has a fused loss of its own, and turns Liger's off.
        is_trls = type(self.job.settings).__module__.startswith("trl.")
        if language_model is None or (is_trls and not sys.modules["trl"].__version__.startswith("0.")):
            return None
        if lacking := needing("liger-kernel", "liger_kernel"):
            return {"code": "", **lacking}
        if self.job.trainer == "Trainer":
            return self.job.option(use_liger_kernel=True)
        with contextlib.suppress(ImportError, AttributeError, KeyError):
            patches = importlib.import_module(
                "liger_kernel.transformers.monkey_patch"
            ).MODEL_TYPE_TO_APPLY_LIGER_FN
            name = patches[getattr(language_model.config, "model_type", None)].__name__
            return for_model(
                language_model, f"from liger_kernel.transformers import {name}\n{name}(model=MODEL)"
            )
        return None
