"""Loads the crate `memfit-job`: the follower, the digest of a call's inputs, and the hot path of values."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
from typing import Any

from . import channel

_INSTALLED = os.path.join(os.path.dirname(os.path.realpath(__file__)), "../../_native/libmemfit_job.so")


@functools.cache
def module() -> Any:
    loader = importlib.machinery.ExtensionFileLoader(
        "memfit_job", channel.setting("native_module") or _INSTALLED
    )
    loaded = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    )
    loader.exec_module(loaded)
    return loaded
