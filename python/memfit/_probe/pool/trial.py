"""What `memory` needs of the pool in a trial: on the host with `--device cpu`, or on a card."""

from __future__ import annotations

import array
import os
import resource
import sys

from .. import channel, ending, pool
from .library import AttachError, library

_owner: int | None = None
_made_before_recording: list[tuple[int, int, int]] = []


def install_on_host() -> None:
    try:
        pool.install()
    except AttachError as error:
        ending.refuse("pool-not-attached", str(error))
    _begin()
    channel.on_connect(_begin)


def _begin() -> None:
    global _owner
    _owner = os.getpid()
    if library().memfit_set_ceiling(channel.setting("host_limit_bytes")) is not None:
        # What was made at import is already too much.
        ending.stop("out-of-memory")
    pool.reset_peaks()


def is_jobs_process() -> bool:
    """Not a worker, forked or spawned, nor a helper that imports torch and makes nothing."""
    is_worker = sys.modules["torch.utils.data"].get_worker_info() is not None
    figures = pool.statistics()
    return _owner == os.getpid() and not is_worker and figures.peak_requested_bytes + figures.refusals > 0


def record(most_events: int, device: int | None) -> None:
    _made_before_recording[:] = pool.live_blocks(device)
    pool.start_recording(most_events, device)


def requests(device: int | None) -> array.array[int] | None:
    """Action, address, size and stream of each event, or `None` if there were too many."""
    events, dropped = pool.drain(device)
    del events[pool.EVENT_WORDS - 1 :: pool.EVENT_WORDS]
    words = array.array("Q")
    while _made_before_recording:
        address, size, _ = _made_before_recording.pop()
        words.extend((pool.ALLOCATE, address, size, 0))
    return None if dropped else words + events


def say_what_is_outside() -> None:
    outside = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - pool.statistics().peak_held_bytes
    measured = f" This process had about {outside >> 20} MiB outside the pool." if outside > 0 else ""
    channel.caveat(
        "outside-pool",
        "Only PyTorch's tensors are counted. The interpreter, libraries, numpy buffers, shared memory "
        f"and loader workers come on top, and --overhead sets memory aside for them.{measured}",
    )
