"""How a process's part in a run ends: by the job's own exit, or stopped by the probe."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from . import channel

_reporters: list[Callable[[bool], None]] = []
_stopped_for: str | None = None
exit_at_once = os._exit
_sleep = time.sleep


def before_end(reporter: Callable[[bool], None]) -> None:
    """Has `reporter(stopped)` called once as this process ends."""
    _reporters.append(reporter)


def install() -> None:
    atexit.register(_at_exit)

    # Children of multiprocessing leave this way, without running exit handlers.
    def reporting_exit(status: int) -> NoReturn:
        try:
            _report(stopped=False)
        finally:
            exit_at_once(status)

    os._exit = reporting_exit


def stop(kind: str = "seen-enough", **fields: Any) -> NoReturn:
    """Ends the run here, in a way that the job cannot catch."""
    global _stopped_for
    _stopped_for = kind
    try:
        _report(stopped=kind != "served")
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        channel.send(kind, **fields)
        # The launcher now ends the whole job. Exiting first would let a wrapper script carry on.
        _sleep(60)
    finally:
        exit_at_once(1)


def report_early() -> None:
    """For a process that has done all that counts, and will be killed."""
    _report(stopped=False)


def begin_running_out() -> None:
    global _stopped_for
    _stopped_for = "out-of-memory"


def has_begun() -> bool:
    return _stopped_for is not None or not _reporters


def ran_out() -> bool:
    return _stopped_for == "out-of-memory"


def refuse(code: str, message: str) -> NoReturn:
    stop("refusal", code=code, message=message)


def _report(stopped: bool) -> None:
    while _reporters:
        _reporters.pop(0)(stopped)


def _at_exit() -> None:
    _report(stopped=False)
    if channel.setting("trial"):
        # Spares the interpreter a last collection over everything that torch imported.
        gc.freeze()
