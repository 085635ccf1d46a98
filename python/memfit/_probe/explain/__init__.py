"""Records a job for `memfit explain` and `memfit.watch()`. See docs/findings.md."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from .. import channel, ending
from .recorder import Recorder
from .sources import CudaSource, PoolSource

__all__ = ["CudaSource", "PoolSource", "Recorder", "install"]


def install() -> None:
    """Records this process of a launched job into the run's folder. Call it after `import torch`."""
    from .. import memory

    source = PoolSource() if channel.setting("host_pool") else CudaSource()
    recorder = Recorder(source, spool_folder=channel.path(""))
    _follow_checkpoints(recorder)
    memory.when_cuda_starts(lambda: _record(recorder))


def _follow_checkpoints(recorder: Recorder) -> None:
    """A checkpoint is often loaded into a model that is still on the CPU, before recording starts."""
    load_state_dict = torch.nn.Module.load_state_dict

    @functools.wraps(load_state_dict)
    def load_and_note(model: torch.nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = load_state_dict(model, state_dict, *args, **kwargs)
        recorder.note_checkpoint(state_dict.values())
        return result

    torch.nn.Module.load_state_dict = load_and_note  # type: ignore[method-assign, assignment]


def _record(recorder: Recorder) -> None:
    from .. import cycle

    try:
        recorder.start()
    except RuntimeError as error:
        ending.refuse("cannot-record", str(error))

    def finish(stopped: bool) -> None:
        crashed = hasattr(sys, "last_traceback")
        recorder.stop(channel.path(""), completed=not (stopped or crashed or cycle.progress().was_cut))

    ending.before_end(finish)
