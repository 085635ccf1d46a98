"""memfit: the largest batch that fits a GPU, and where its memory goes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._pool import install

__all__ = ["install"]

# Each name's module is imported at its first use, so that `import memfit` does not import torch.
_MODULES = {"install": "_pool"}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'memfit' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
