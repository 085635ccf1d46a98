from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ..core.patches import wrap
from .job import Job
from .offers import BaseSurvey, Change, here, repeated_block, users_name_for
from .options import users_own_call

_CODE = """\
from torch.distributed.fsdp import fully_shard
for block in reversed(list({model}.modules())[1:]):
    if type(block).__name__ == "{block}":
        fully_shard(block)
fully_shard({model})"""


class Survey(BaseSurvey):
    _offer: Change | None = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)

        def notice(
            original: Callable[..., None], wrapper: Any, module: Module, *args: Any, **kwargs: Any
        ) -> None:
            if torch.distributed.get_world_size() > 1:
                self._offer = self._offer_for(module)
            original(wrapper, module, *args, **kwargs)

        wrap(DistributedDataParallel, "__init__", notice)

    def _offer_for(self, model: Module) -> Change | None:
        if users_own_call():
            name = users_name_for(model).partition(".")[0]
            code = _CODE.format(model=name, block=repeated_block(model) or "Linear")
            place = "In place of DistributedDataParallel, and before the optimizer is made,"
            return here(code, name=name, place=place)
        # Newer versions of Transformers take a switch in place of the words.
        is_switch = "bool" in str(
            getattr(getattr(self.job.settings, "__dataclass_fields__", {}).get("fsdp"), "type", "")
        )
        options: dict[str, Any] = {
            "Trainer": {"fsdp": is_switch or "full_shard auto_wrap"},
            "Lightning": {"strategy": "fsdp"},
        }
        return self.job.option(**options[self.job.trainer]) if self.job.trainer in options else None

    def offer(self) -> Change | None:
        return self._offer


def apply(change: Change) -> None:
    def shard(_: type, module: Module, *__: Any, **___: Any) -> Module:
        exec(change["code"], {change["name"]: module})
        return module

    DistributedDataParallel.__new__ = staticmethod(shard)  # type: ignore[assignment]
