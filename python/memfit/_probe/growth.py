"""Notices memory that piles up, which a trial that is cut short would otherwise understate."""

from __future__ import annotations

from collections import deque

from . import channel

_READINGS = 4
# Scalar losses kept in a list grow by less, and take millions of steps to matter.
_LEAST_BYTES = 16 * 1024


class Growth:
    """The live bytes at the same point of successive steps or batches."""

    def __init__(self) -> None:
        self._readings: deque[int] = deque(maxlen=_READINGS)

    def add(self, live_bytes: int) -> None:
        self._readings.append(live_bytes)

    def warn(self, unit: str) -> None:
        readings = list(self._readings)
        rate = min((later - earlier for earlier, later in zip(readings, readings[1:])), default=0)
        if len(readings) == _READINGS and rate >= _LEAST_BYTES:
            shown = f"{rate / 2**20:.1f} MiB" if rate >= 2**20 else f"{rate / 2**10:.1f} KiB"
            channel.caveat(
                "memory-grows",
                f"Memory grew by {shown} with each {unit}, so a longer run needs more than this one did. "
                "--steps all runs the whole job.",
            )
