"""A trial's output goes to a file. Started from a terminal, it would have had that terminal's size."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType

from ..core.patches import wrap

_INPUT = 0


def lend_size(_: ModuleType) -> None:
    def size(original: Callable[..., os.terminal_size], *descriptor: int) -> os.terminal_size:
        try:
            return original(*descriptor)
        except OSError:
            return original(_INPUT)

    if os.isatty(_INPUT):
        wrap(os, "get_terminal_size", size)
