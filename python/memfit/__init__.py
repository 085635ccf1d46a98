"""memfit: the largest batch that fits a GPU, and where its memory goes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._autobatch import autobatch, check_train_batch_size
    from ._errors import DoesNotFitError
    from ._pool import install
    from ._predict import Predictions, predict, predict_batches
    from ._search import BatchPlan, find_batch_size
    from ._sequences import PadCollate, TokenBudgetSampler
    from ._watch import Report, watch

__all__ = [
    "BatchPlan",
    "DoesNotFitError",
    "PadCollate",
    "Predictions",
    "Report",
    "TokenBudgetSampler",
    "autobatch",
    "check_train_batch_size",
    "find_batch_size",
    "install",
    "predict",
    "predict_batches",
    "watch",
]

# Each name's module is imported at its first use, so that `import memfit` does not import torch.
_MODULES = {
    "BatchPlan": "_search",
    "DoesNotFitError": "_errors",
    "PadCollate": "_sequences",
    "Predictions": "_predict",
    "Report": "_watch",
    "TokenBudgetSampler": "_sequences",
    "autobatch": "_autobatch",
    "check_train_batch_size": "_autobatch",
    "find_batch_size": "_search",
    "install": "_pool",
    "predict": "_predict",
    "predict_batches": "_predict",
    "watch": "_watch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'memfit' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
