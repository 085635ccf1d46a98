"""Transformers 4 and 5. `Trainer` evaluates by counting steps, so ending its loader early would skip that."""

import os
import sys
from typing import Any

from ..core import channel
from ..core.patches import wrap, wrap_class_method
from ..core.stepping_aside import stepping_aside
from ..trial import cycle
from ..values import weights
from . import hollow_folders


def skip_weights(modeling: Any) -> None:
    weights.skip_in_from_pretrained(modeling.PreTrainedModel)


def note_hub_kernels(modeling: Any) -> None:
    def load(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        is_default = hasattr(modeling, "_kernels_enabled") and kwargs.get("use_kernels") is None
        is_wanted = (is_default or kwargs.get("use_kernels")) and modeling.is_kernels_available()
        if not is_wanted or os.environ.get("USE_HUB_KERNELS") != "not-in-a-dry-run":
            return original(cls, *args, **kwargs)
        loaded = original(cls, *args, **{**kwargs, "use_kernels": False})
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if any(hasattr(it, "kernel_layer_name") or hasattr(it, "_kernel_funcs") for it in model.modules()):
            channel.caveat("hub-kernels")
        return loaded

    wrap_class_method(modeling.PreTrainedModel, "from_pretrained", load)


def build(model_class: Any, folder: str, options: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    config: Any = options.get("config")
    if not hasattr(config, "to_dict"):
        config = model_class.config_class.from_pretrained(config or folder)
    saved = config.to_dict()
    model = model_class(type(config).from_dict(saved))
    tensors = hollow_folders.saved_tensors(model)
    # Version 5 keeps experts fused, and its checkpoints do not.
    if loading := sys.modules.get("transformers.core_model_loading"):
        tensors = loading.revert_weight_conversion(model, tensors)
    return tensors, saved.get("dtype") or saved.get("torch_dtype")


def load_from_configs(modeling: Any) -> None:
    hollow_folders.fill_in_from_pretrained(modeling.PreTrainedModel, "model", build)


def never_stop_early(callbacks: Any) -> None:
    cycle.silence_in_trials(callbacks.EarlyStoppingCallback, "on_evaluate")


def evaluate_early(module: Any) -> None:
    class EvaluateEarly(module.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            progress = cycle.progress()
            wanted = progress.steps_per_pass(args.gradient_accumulation_steps)
            if progress.step_of_evaluation is None and progress.steps >= wanted:
                control.should_evaluate = True

    class Plan(module.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            progress = cycle.progress()
            progress.planned_steps = progress.steps + state.max_steps - state.global_step

    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with stepping_aside(module.__name__, "brings evaluation forward"):
            strategy = getattr(trainer.args, "eval_strategy", None) or trainer.args.evaluation_strategy
            if cycle.progress().cuts_training and strategy != "no":
                trainer.add_callback(EvaluateEarly())
            trainer.add_callback(Plan())
        return original(trainer, *args, **kwargs)

    wrap(module.Trainer, "train", train)
