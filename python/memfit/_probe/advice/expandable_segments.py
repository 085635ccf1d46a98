from __future__ import annotations

import shlex
import warnings

import torch

from .. import allocator
from .offers import BaseSurvey, Change


class Survey(BaseSurvey):
    def offer(self) -> Change | None:
        if not allocator.is_native() or any(segment["is_expandable"] for segment in allocator.segments()):
            return None
        variable, settings = allocator.settings()
        kept = [part for part in settings.split(",") if part and "expandable" not in part]
        value = ",".join([*kept, "expandable_segments:True"])
        return {"code": f"export {variable}={shlex.quote(value)}", "target": value}


def apply(change: Change) -> None:
    def configure() -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.memory._set_allocator_settings(change["target"])

    torch.cuda._lazy_call(configure)  # type: ignore[no-untyped-call]
