"""Tells the launcher how far the trial has come, and sums it up when the user will wait no longer."""

from __future__ import annotations

import _thread
import os
import sys
import threading
import time
from collections.abc import Callable

from ..core import channel, ending
from ..core.users_code import line_to_show

_POLL_SECONDS = 0.1
# The job's next call of a model is the safer place to stop, but may be long in coming.
_GRACE_SECONDS = 0.5
# The job may shorten `time.sleep`.
_sleep = time.sleep

is_asked_to_stop = False
# Sends the record. It is set once the job has a course to tell of.
tell: Callable[[], None] | None = None


def install() -> None:
    # Not a `threading.Thread`, which the job could list or wait for.
    _thread.start_new_thread(_watch, (channel.path("where"), threading.main_thread().ident or 0))


def _watch(request: str, main: int) -> None:
    global is_asked_to_stop
    while not os.access(request, os.F_OK):
        _sleep(_POLL_SECONDS)
        if tell is not None:
            tell()
    # The process that uses the card speaks first, and not its helpers.
    _sleep(0 if tell else 2 * _POLL_SECONDS)
    innermost = sys._current_frames().get(main)
    if innermost and (frame := line_to_show(innermost)):
        channel.send("stood", file=frame.f_code.co_filename, line=frame.f_lineno)
    is_asked_to_stop = True
    _sleep(_GRACE_SECONDS)
    # A process that only waits for another, as a wrapper does, has nothing to sum up.
    if tell is not None and not ending.has_begun():
        ending.stop()
