"""Reads TensorFlow's pool."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from . import account, eager, xla

_ADVICE = (
    "TensorFlow's pool stops short of the free memory by a reserve of its own, of up to 1.8 GiB, unless the "
    "job sets a lower limit. TF_DEVICE_MIN_SYS_MEMORY_IN_MB sets that reserve."
)
# A pool that grows begins with a region this small, for the scratch of its first kernel.
_FIRST_REGION = 4 << 20

_peaks_before_reset: dict[str, int] = {}
_made_session = False


def attach(tensorflow: Any) -> None:
    context = sys.modules.get("tensorflow.python.eager.context")
    if context is None:
        # Something else of that name, such as a stub for type checkers.
        return
    _remember_peaks(context.Context)
    _notice_sessions(tensorflow.compat.v1.Session.__base__)
    eager.install(tensorflow)
    account.stop_trial_at_out_of_memory(tensorflow.errors.OpError, _ADVICE)
    account.watch(lambda: _read(tensorflow, context.context_safe()))


def _remember_peaks(context_class: Any) -> None:
    reset = context_class.reset_memory_stats

    @functools.wraps(reset)
    def reset_memory_stats(self: Any, dev: str) -> None:
        name = ":".join(dev.upper().lstrip("/").split(":")[-2:])
        _peaks_before_reset[name] = max(self.get_memory_info(dev)["peak"], _peaks_before_reset.get(name, 0))
        reset(self, dev)

    context_class.reset_memory_stats = reset_memory_stats


def _notice_sessions(session_class: Any) -> None:
    construct = session_class.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        global _made_session
        construct(self, *args, **kwargs)
        _made_session = True

    session_class.__init__ = __init__


def _read(tensorflow: Any, context: Any) -> account.Pool | None:
    # Asking a TensorFlow that was only imported would start it, and it would take the card.
    if not _made_session and (context is None or not context._initialized):
        return None
    names = [f"GPU:{index}" for index, _ in enumerate(tensorflow.config.list_logical_devices("GPU"))]
    peaks = [tensorflow.config.experimental.get_memory_info(name)["peak"] for name in names]
    used_bytes = sum(max(peak, _peaks_before_reset.get(name, 0)) for name, peak in zip(names, peaks))
    # Growth can be set by a variable, a call or a session's options, but it shows in the regions.
    mode = "growing" if xla.regions()[0] <= _FIRST_REGION else "preallocated"
    if os.environ.get("TF_GPU_ALLOCATOR", "") in ("cuda_malloc", "cuda_malloc_async", "memory_guard"):
        mode = "other"
    return account.Pool("TensorFlow", tensorflow.__version__, used_bytes, mode)
