"""How many samples a data set is to have, which depends on whether it is for training."""

from __future__ import annotations

import itertools
import linecache
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..core import channel
from ..core.users_code import LIBRARY, USER, frames, variables

_EVALUATION = re.compile(
    r"(?<![a-z])(val|valid|validation|test|testing|eval|dev)(set|data|loader|dataset)?(?![a-z])"
)
_SHARE_FOR_EVALUATION = 10
# More than a batch of most jobs, since an evaluation's full batch may be the peak.
_LEAST_FOR_EVALUATION = 1000
_CALLERS = 3

# The fewest real samples that were made to stand for a training set.
fewest_present: int | None = None


def wanted(is_for_evaluation: bool, present: int = 0) -> int:
    """Never fewer than are `present`, since those that were left out might be the largest."""
    global fewest_present
    count: int = channel.setting("elsewhere")["samples"]
    others = max(count // _SHARE_FOR_EVALUATION, min(count, _LEAST_FOR_EVALUATION))
    channel.caveat("samples-repeated", count=f"{count:,}", others=f"{others:,}")
    if 0 < present < count and not is_for_evaluation:
        fewest_present = min(fewest_present or present, present)
    return max(others if is_for_evaluation else count, present)


def note_unequal_sizes() -> None:
    if fewest_present is not None:
        channel.caveat("samples-differ", present=f"{fewest_present:,}", count=f"{wanted(False):,}")


def names_evaluation(names: Iterable[Any]) -> bool | None:
    """None if the names do not tell. Only a path's last part counts."""
    words = [
        os.path.basename(os.path.normpath(it)).lower() for it in names if isinstance(it, (str, os.PathLike))
    ]
    if any("train" in word for word in words):
        return False
    return any(map(_EVALUATION.search, words)) or None


def is_for_evaluation(arguments: Mapping[str, Any], dataset: object = None) -> bool:
    """By what the job passes, or else by its name for the result. A doubtful one is for training."""
    for name, value in arguments.items():
        if isinstance(value, bool) and (told := names_evaluation([name])) is not None:
            return told == value
    callers = list(itertools.islice(frames(USER, LIBRARY), _CALLERS))
    held = [name for frame in callers for name, it in variables(frame) if it is dataset is not None]
    lines = (linecache.getline(frame.f_code.co_filename, frame.f_lineno) for frame in callers)
    targets = ([found[1]] for line in lines if (found := re.match(r"\s*([\w.]+)\s*=", line)))
    answers = map(names_evaluation, itertools.chain([list(arguments.values()), held], targets))
    return next((answer for answer in answers if answer is not None), False)
