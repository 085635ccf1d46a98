"""Lets TensorFlow and JAX run on the null GPU, and reads their memory pools."""

from __future__ import annotations

import importlib
from types import ModuleType

from .. import channel
from ..imports import when_imported

# For each module of a framework, the part of this package that hooks it, and the function that does.
_HOOKS = {
    # It loads before TensorFlow's libraries, which look for CUDA's as they load.
    "tensorflow.python.platform.self_check": ("xla", "prepare"),
    "tensorflow": ("tensorflow", "attach"),
    "jax._src.xla_bridge": ("xla", "prepare"),
    "jax": ("jax", "attach"),
    "keras.src.callbacks.callback_list": ("keras", "attach"),
}


def install() -> None:
    """Imports no framework: each is hooked when the job imports it."""
    if not channel.setting("null_gpu"):
        return
    for name, (part, function) in _HOOKS.items():

        def hook(module: ModuleType, part: str = part, function: str = function) -> None:
            getattr(importlib.import_module(f".{part}", __name__), function)(module)

        when_imported(name, hook)
