"""memfit: the largest batch that fits a GPU, and where its memory goes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._asking import FitError
    from ._autobatch import autobatch, check_train_batch_size
    from ._errors import DoesNotFitError
    from ._explain import Explanation, explain
    from ._fit import FitResult, fit
    from ._pool import install
    from ._predict import Predictions, predict, predict_batches
    from ._search import BatchPlan, find_batch_size
    from ._sequences import PadCollate, TokenBudgetSampler
    from ._watch import Report, watch

__all__ = [
    "BatchPlan",
    "DoesNotFitError",
    "Explanation",
    "FitError",
    "FitResult",
    "PadCollate",
    "Predictions",
    "Report",
    "TokenBudgetSampler",
    "autobatch",
    "check_train_batch_size",
    "explain",
    "find_batch_size",
    "fit",
    "install",
    "predict",
    "predict_batches",
    "watch",
]

# Each name's module is imported at its first use, so that `import memfit` does not import torch.
_MODULES = {
    "_asking": ("FitError",),
    "_autobatch": ("autobatch", "check_train_batch_size"),
    "_errors": ("DoesNotFitError",),
    "_explain": ("Explanation", "explain"),
    "_fit": ("FitResult", "fit"),
    "_pool": ("install",),
    "_predict": ("Predictions", "predict", "predict_batches"),
    "_search": ("BatchPlan", "find_batch_size"),
    "_sequences": ("PadCollate", "TokenBudgetSampler"),
    "_watch": ("Report", "watch"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(
                    name, getattr(importlib.import_module(f".{module}", __name__), name)
                )
        raise AttributeError(f"module 'memfit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
