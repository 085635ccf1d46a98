"""What the job's own lines cost around a call. A trainer's cost far more than a plain loop's."""

from __future__ import annotations

from typing import Any

from ..core.calls import Count

_CALLS_PER_UNIT = 30
_PERIOD = 512
# The least of these rounds counts, since a progress bar is drawn by the clock.
_ROUNDS = 4


class Overhead:
    def __init__(self, follower: Any) -> None:
        self._follower = follower
        self._skipped = 0
        self._work = 0.0
        self._counts: list[int] = []
        self._count: Count | None = None

    def stop_counting(self) -> None:
        """Called as a model is, so that only skipped steps are counted."""
        if self._count is not None:
            self._counts.append(self._count.stop())
            self._count = None
            if len(self._counts) == _ROUNDS:
                # Rounded down to a power of two, so that what is left of the clock's noise changes nothing.
                self._work = (1 << min(self._counts).bit_length()) // 2 / _CALLS_PER_UNIT
                self._counts.clear()

    def on_skip(self, further_work: float) -> None:
        self._follower.charge(self._work + further_work, False)
        self._skipped += 1
        if _PERIOD // 16 <= self._skipped % _PERIOD < _PERIOD // 16 + _ROUNDS:
            self._count = Count()
