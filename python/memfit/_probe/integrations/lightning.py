"""Lightning 2. It validates by counting batches, so its own limits are lowered in the place of a cut."""

import math
from typing import Any

from ..core.patches import wrap
from ..core.stepping_aside import stepping_aside
from ..trial import cycle


def never_stop_early(callbacks: Any) -> None:
    cycle.silence_in_trials(callbacks.EarlyStopping, "_run_early_stopping_check")


def shorten_epochs(module: Any) -> None:
    def fit(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # Lightning validates when its count of batches reaches the figures that it works out here.
        def set_up_data(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            with stepping_aside(module.__name__, "shortens epochs"):
                _shorten(trainer)

        if cycle.progress().steps_wanted is not None:
            with stepping_aside(module.__name__, "shortens epochs"):
                wrap(trainer.fit_loop, "setup_data", set_up_data)
                if cycle.progress().cuts_training and trainer.check_val_every_n_epoch is not None:
                    trainer.check_val_every_n_epoch = 1
        return original(trainer, *args, **kwargs)

    wrap(module.Trainer, "fit", fit)


def _shorten(trainer: Any) -> None:
    progress, loop, accumulation = cycle.progress(), trainer.fit_loop, trainer.accumulate_grad_batches
    if progress.planned_steps is None:
        planned = trainer.estimated_stepping_batches
        progress.planned_steps = progress.steps + int(planned) if 0 < planned < math.inf else 0
    if not progress.cuts_training:
        return
    batches = progress.steps_per_pass(accumulation) * accumulation
    if loop.max_batches > batches:
        loop.max_batches = batches
        cycle.note_cut("training")
    if trainer.val_check_batch is not None:
        trainer.val_check_batch = min(trainer.val_check_batch, loop.max_batches)
