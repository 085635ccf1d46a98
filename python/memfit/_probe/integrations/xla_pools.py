"""Sums up a TensorFlow or JAX process for the launcher, and stops a trial that runs out of memory."""

from __future__ import annotations

import atexit
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..core import channel, ending
from . import xla


@dataclass
class Pool:
    framework: str
    version: str
    # The most that was in use at one time, scratch included.
    peak_used_bytes: int
    # "preallocated", "growing", or "other" for an allocator that is not the framework's pool.
    mode: str


@dataclass
class Progress:
    optimizer_steps: int = 0
    saw_evaluation: bool = False
    was_cut: bool = False


progress = Progress()

_OUT_OF_MEMORY = re.compile(
    r"OOM when allocating.*(?:GPU|gpu)|[Oo]ut of memory|OUT_OF_MEMORY|failed to allocate memory"
    r"|Dst tensor is not initialized|Failed to allocate (?:request for|\d+ bytes)"
)
_REQUEST = re.compile(r"allocate (?:request for )?([\d.]+) ?(bytes|B|KiB|MiB|GiB|TiB)")
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}

_readers: list[Callable[[], Pool | None]] = []


def watch(reader: Callable[[], Pool | None]) -> None:
    """Has `reader` called once as the process ends, if it took memory from the card."""
    _readers.append(reader)
    # Registered after the framework's own exit handlers, so it runs while the pool is still there.
    atexit.register(_report, stopped=False)
    ending.before_end(_report)


def stop_trial_at_out_of_memory(error_class: Any, advice: str) -> None:
    """Looks at each error as it is made, so that a job cannot hide one by catching it."""
    construct = error_class.__init__

    def __init__(self: BaseException, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        check_error(str(getattr(self, "message", self)), advice)

    error_class.__init__ = __init__


def check_error(message: str, advice: str) -> None:
    if channel.setting("trial") and _OUT_OF_MEMORY.search(message) and xla.regions():
        request = _REQUEST.search(message)
        requested_bytes = int(float(request[1]) * _UNITS.get(request[2], 1)) if request else None
        channel.caveat("pool-limit", advice=advice)
        ending.stop("out-of-memory", requested_bytes=requested_bytes)


def _report(stopped: bool) -> None:
    readers, regions = _readers[:], xla.regions()
    _readers.clear()
    pools = [pool for read in readers if regions and (pool := read()) and pool.peak_used_bytes]
    if not pools:
        return
    pool = max(pools, key=lambda pool: pool.peak_used_bytes)
    used_bytes = sum(pool.peak_used_bytes for pool in pools)
    _warn(pool, is_alone=len(pools) == 1)
    completed = not stopped and not progress.was_cut
    channel.send(
        "summary",
        peaks={
            "peak_requested_bytes": used_bytes,
            "peak_allocated_bytes": used_bytes,
            "peak_reserved_bytes": max(sum(regions), used_bytes),
        },
        coverage={
            "optimizer_steps": progress.optimizer_steps,
            "saw_evaluation": progress.saw_evaluation,
            "completed": completed,
            "skipped_steps": 0,
            "whole_run": completed,
            "total_steps": progress.optimizer_steps if completed else None,
            "samples_seen": None,
            "samples_total": None,
        },
        followed=False,
        events=0,
        has_settled=True,
        shapes_varied=False,
        # A pool asks for less and less until the card agrees, so a refusal is no failure.
        watches_out_of_memory=True,
        has_own_allocator=False,
    )
    if channel.setting("explain"):
        with open(channel.path(f"pool-{os.getpid()}.json"), "w", encoding="utf-8") as file:
            json.dump({**vars(pool), "peak_used_bytes": used_bytes, "regions": regions}, file)


def _warn(pool: Pool, is_alone: bool) -> None:
    channel.caveat("no-values", framework=pool.framework)
    if pool.mode == "preallocated":
        channel.caveat("preallocated", framework=pool.framework)
    if not is_alone:
        channel.caveat("two-pools")
