"""How much the job has learnt so far. Guessed losses fall with it, and guessed scores rise."""

from __future__ import annotations

# What is left to learn at the end of a loop, so that a later stage can still improve.
_LEFT_AT_THE_END = 0.03
_STEPS_ASSUMED = 1000
_WORSE_EACH_STEP = 1e-4

# Backward passes, which only a trial counts.
steps = 0
# The trial is one in which the job learns nothing, and gets a little worse.
levels_off = False
_left = 1.0
_steps_to_go = float(_STEPS_ASSUMED)
_stage_began, _share_done = 0, 0.0


def note_share_done(share: float | None) -> None:
    global _steps_to_go, _stage_began, _share_done
    if share is not None and share < _share_done / 2:
        _stage_began = steps
    _share_done, made = share or 0, steps - _stage_began
    _steps_to_go = made / share * (1 + _LEFT_AT_THE_END) - made if share and made else made + _STEPS_ASSUMED


def step() -> None:
    """What is left shrinks in a straight line towards the loop's end, and never stands still."""
    global steps, _left, _steps_to_go
    steps += 1
    _left *= 1 - 1 / max(_steps_to_go, 4)
    _steps_to_go = max(_steps_to_go - 1, (steps - _stage_began) * _LEFT_AT_THE_END)


def loss() -> float:
    """Falls quickly at first, to pass thresholds early, and then steadily, so as never to level off."""
    if levels_off:
        return 1 + steps * _WORSE_EACH_STEP
    return 0.96 * _left**20 + 0.04 * _left


def share_right() -> float:
    if levels_off:
        return 0.5 / loss()
    return 1 - 0.7 * _left**10 - 0.2 * _left
