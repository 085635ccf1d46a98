"""Shortens the epochs of trainers that schedule evaluation by counting steps.

Ending their data loader early would skip the evaluation, so their own limits are lowered instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .imports import when_imported
from .progress import Progress


def install(progress: Callable[[], Progress]) -> None:
    def before(method: str, shorten: Callable[[Any, Progress], None]) -> Callable[[ModuleType], None]:
        def hook(module: ModuleType) -> None:
            original = getattr(module.Trainer, method)

            @functools.wraps(original)
            def shortened(trainer: Any, *args: Any, **kwargs: Any) -> Any:
                if progress().steps_wanted is not None and progress().cuts != "none":
                    shorten(trainer, progress())
                return original(trainer, *args, **kwargs)

            setattr(module.Trainer, method, shortened)

        return hook

    when_imported("transformers.trainer", before("train", _shorten_hugging_face))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", before("fit", _shorten_lightning))


def _shorten_hugging_face(trainer: Any, progress: Progress) -> None:
    import transformers

    strategy = getattr(trainer.args, "eval_strategy", None) or trainer.args.evaluation_strategy
    if strategy == "no":
        return

    class EvaluateEarly(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if progress.step_of_evaluation is None and progress.steps >= progress.steps_per_pass(
                args.gradient_accumulation_steps
            ):
                control.should_evaluate = True

    trainer.add_callback(EvaluateEarly())


def _shorten_lightning(trainer: Any, progress: Progress) -> None:
    accumulation = trainer.accumulate_grad_batches
    batches = progress.steps_per_pass(accumulation) * accumulation
    loop = trainer.fit_loop
    set_up_data = loop.setup_data

    # Lightning validates when its count of batches reaches the figures that it works out here.
    def setup_data(*args: Any, **kwargs: Any) -> None:
        set_up_data(*args, **kwargs)
        if loop.max_batches > batches:
            loop.max_batches = batches
            progress.note_cut("training")
        if trainer.val_check_batch is not None:
            trainer.val_check_batch = min(trainer.val_check_batch, loop.max_batches)

    loop.setup_data = setup_data
    if trainer.check_val_every_n_epoch is not None:
        trainer.check_val_every_n_epoch = 1
