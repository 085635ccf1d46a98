"""What the API tells its user: log lines, warnings and progress."""

from __future__ import annotations

import logging
import os
import sys
import time
import warnings

_logger = logging.getLogger("memfit")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def log(message: str) -> None:
    """Logs to the `memfit` logger, or to standard error in a program that has not set up logging."""
    if _logger.hasHandlers():
        _logger.info(message)
    elif _logger.isEnabledFor(logging.INFO):
        print(message, file=sys.stderr)


def warn(message: str) -> None:
    """Warns at the line that called into memfit."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


class Progress:
    """A count of samples on standard error: redrawn in a terminal or notebook, and seldom in a file."""

    def __init__(self, total: int | None, shown: bool) -> None:
        self._total, self._done = total, 0
        self._shown = shown and sys.stderr is not None
        self._redraws = self._shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._started = self._drawn = time.monotonic()

    def advance(self, samples: int) -> None:
        self._done += samples
        if time.monotonic() - self._drawn > (0.1 if self._redraws else 30):
            self._draw(end="" if self._redraws else "\n")

    def close(self) -> None:
        self._draw(end="\n")

    def _draw(self, end: str) -> None:
        self._drawn = time.monotonic()
        if self._shown:
            count = f"{self._done:,}" + (f"/{self._total:,}" if self._total else "")
            line = f"predict: {count} samples in {self._drawn - self._started:.1f} s"
            print(f"\r{line}" if self._redraws else line, end=end, file=sys.stderr, flush=True)
