"""Marks the job's own readings of the clock, since a dry run is over long before a real one."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from ..core import ending
from ..core.users_code import USER, origin
from . import branches, numbers

reads = 0


class _Clock:
    """Not a function, which would become a method where a class keeps it."""

    def __init__(self, read: Callable[[], float], steers: bool) -> None:
        self._read, self._steers, self.__name__ = read, steers, read.__name__

    def __call__(self) -> float:
        global reads
        caller = sys._getframe().f_back
        if caller is None or origin(caller.f_code.co_filename) != USER:
            return self._read()
        reads += 1
        return numbers.marked(self._read(), is_clock=True) if self._steers else self._read()

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (time, self.__name__)


def install(steers: bool) -> None:
    for name in ("time", "monotonic", "perf_counter"):
        setattr(time, name, _Clock(getattr(time, name), steers))
    if steers:
        numbers.install()
        ending.before_end(branches.report)
