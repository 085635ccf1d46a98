"""Serves `memfit fit --advise`: lists the changes that could help a job, and runs it with one of them."""

from __future__ import annotations

from .. import channel
from . import changes, survey

__all__ = ["install"]


def install() -> None:
    # A warm parent imports torch before it knows which change each of its trials will get.
    channel.on_connect(_follow_settings)
    _follow_settings()


def _follow_settings() -> None:
    change = channel.setting("change")
    if change is None:
        return
    if change["kind"] == "survey":
        survey.start()
    else:
        changes.apply(change)
