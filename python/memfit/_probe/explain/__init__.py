"""Records a job for `memfit explain` and `memfit.watch()`. See docs/findings.md."""

from __future__ import annotations

import sys

from .. import channel, ending
from .recorder import Recorder
from .sources import CudaSource, PoolSource, Source

__all__ = ["CudaSource", "PoolSource", "Recorder", "install"]


def install() -> None:
    """Records this process of a launched job into the run's folder. Call it after `import torch`."""
    from .. import memory

    memory.when_cuda_starts(lambda: _record(PoolSource() if channel.setting("host_pool") else CudaSource()))


def _record(source: Source) -> None:
    from .. import cycle

    recorder = Recorder(source, spool_folder=channel.path(""))
    try:
        recorder.start()
    except RuntimeError as error:
        ending.refuse("cannot-record", str(error))

    def finish(stopped: bool) -> None:
        crashed = hasattr(sys, "last_traceback")
        recorder.stop(channel.path(""), completed=not (stopped or crashed or cycle.progress().was_cut))

    ending.before_end(finish)
