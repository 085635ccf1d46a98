"""Notices where a job takes another path here than it would on a machine with a card."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..core import channel
from ..core.patches import wrap

_LONGEST_ERROR = 100
_ON_A_CARD = ("CUDAExecutionProvider", "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")


def note_failed_builds(cpp_extension: ModuleType) -> None:
    def build(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].partition(". ")[0][:_LONGEST_ERROR]
            channel.caveat("extension-not-built", name=kwargs.get("name") or args[0], error=reason)
            raise

    for name in ("load", "load_inline"):
        wrap(cpp_extension, name, build)


def note_onnx_on_the_cpu(runtime: ModuleType) -> None:
    def start(original: Callable[..., None], session: Any, /, *args: Any, **kwargs: Any) -> None:
        original(session, *args, **kwargs)
        asked = inspect.signature(original).bind(session, *args, **kwargs).arguments.get("providers") or ()
        names = [it if isinstance(it, str) else it[0] for it in asked]
        wanted = [name for name in names if name in _ON_A_CARD]
        if wanted and not set(wanted) & set(session.get_providers()):
            channel.caveat("ran-on-cpu", library="ONNX Runtime", provider=wanted[0])

    wrap(runtime.InferenceSession, "__init__", start)
