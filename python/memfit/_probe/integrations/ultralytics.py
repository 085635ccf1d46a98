"""Ultralytics 8."""

from typing import Any

from ..trial import cycle


def never_stop_early(utils: Any) -> None:
    cycle.silence_in_trials(utils.EarlyStopping, "__call__")
