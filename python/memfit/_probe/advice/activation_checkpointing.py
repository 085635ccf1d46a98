from __future__ import annotations

from torch.nn import Module

from .. import events
from .offers import Change, ModelSurvey, for_model, repeated_block, run_on_model

apply = run_on_model


class Survey(ModelSurvey):
    def enter_module(self, module: Module) -> None:
        self.is_there_already |= events.in_backward() and next(module.parameters(), None) is not None

    def offer_for(self, model: Module) -> Change | None:
        # Ultralytics builds its model anew, and pickles it.
        if self.job.trainer == "Ultralytics":
            return None
        if getattr(model, "supports_gradient_checkpointing", False) and hasattr(
            model, "gradient_checkpointing_enable"
        ):
            if self.job.trainer == "Trainer":
                name = "activation_checkpointing"
                name = name if hasattr(self.job.settings, name) else "gradient_checkpointing"
                return self.job.option(**{name: True, f"{name}_kwargs": {"use_reentrant": False}})
            return for_model(model, 'MODEL.gradient_checkpointing_enable({"use_reentrant": False})')
        block = repeated_block(model)
        code = (
            "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import "
            "apply_activation_checkpointing\n"
            f'apply_activation_checkpointing(MODEL, check_fn=lambda m: type(m).__name__ == "{block}")'
        )
        return for_model(model, code) if block else None
