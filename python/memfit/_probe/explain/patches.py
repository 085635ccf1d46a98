"""Replaces attributes, and puts them back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, replacement)

        def restore() -> None:
            # Whoever has wrapped the replacement since would lose their own change.
            if getattr(owner, name) is replacement:
                setattr(owner, name, original)

        self._undo.append(restore)

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undo.append(callback)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
