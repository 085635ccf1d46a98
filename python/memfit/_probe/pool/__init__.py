"""memfit's pool inside PyTorch, as Python sees it. The state is all in `libmemfit_hooks.so`.

`device` is `None` for the host's pool, or the index of a card.
"""

from __future__ import annotations

import array
import ctypes
from typing import NamedTuple

from .library import NO_LIMIT, AttachError, check, library, number

__all__ = ["AttachError"]

ALLOCATE, FREE = 0, 1
EVENT_WORDS = 5
_CHUNK_EVENTS = 2048

_installed = False


class Statistics(NamedTuple):
    requested_bytes: int
    # What was requested, rounded up to whole blocks.
    live_bytes: int
    held_bytes: int
    peak_requested_bytes: int
    peak_live_bytes: int
    peak_held_bytes: int
    limit_bytes: int | None
    blocks: int
    refusals: int
    # The size of the last request that was refused.
    refused_bytes: int


def install() -> None:
    """Makes the pool PyTorch's CPU allocator, if it is not already."""
    global _installed
    import torch

    if is_installed():
        return
    check(library().memfit_attach())
    # A build that calls its allocator directly, and not through the linker's table, is untouched.
    tensor = torch.empty(1, dtype=torch.uint8, device="cpu")
    address = tensor.data_ptr()
    was_ours = address in (block[0] for block in live_blocks())
    del tensor
    if not was_ours:
        raise AttachError(f"torch {torch.__version__} does not allocate through c10::alloc_cpu")
    _installed = True


def is_installed() -> bool:
    """Whether `install` has been called through this module, of which a job may have two copies."""
    return _installed


def set_limit(limit_bytes: int | None) -> None:
    """Limits the host's pool, but never to more than the launcher allows.

    Raises `ValueError` if live tensors already need more.
    """
    check(
        library().memfit_set_limit(NO_LIMIT if limit_bytes is None else min(limit_bytes, NO_LIMIT)),
        ValueError,
    )


def statistics(device: int | None = None) -> Statistics:
    words = (ctypes.c_uint64 * len(Statistics._fields))()
    library().memfit_statistics(number(device), words)
    figures = Statistics(*words)
    return figures._replace(limit_bytes=None) if figures.limit_bytes == NO_LIMIT else figures


def reset_peaks(device: int | None = None) -> None:
    library().memfit_reset_peaks(number(device))


def trim(device: int | None = None) -> None:
    """Gives idle pages back."""
    check(library().memfit_trim(number(device)), RuntimeError)


def label_cell() -> ctypes.c_uint64:
    """The current label itself: setting its `value` is cheaper than a call."""
    return ctypes.c_uint64.in_dll(library(), "memfit_label")


def set_label(label: int) -> None:
    """Sets what is copied into each new block and event, on every thread."""
    label_cell().value = label


def start_recording(most_events: int, device: int | None = None) -> None:
    """Starts afresh. Events are dropped while `most_events` wait to be drained."""
    library().memfit_record(number(device), most_events)


def stop_recording(device: int | None = None) -> None:
    """What was recorded can still be drained."""
    library().memfit_record(number(device), 0)


def events_recorded(device: int | None = None) -> int:
    return int(library().memfit_events_recorded(number(device)))


def drain(device: int | None = None) -> tuple[array.array[int], int]:
    """Action, address, size, stream and label of each event, and how many were dropped since the start."""
    words, dropped = array.array("Q"), ctypes.c_uint64()
    chunk = (ctypes.c_uint64 * (EVENT_WORDS * _CHUNK_EVENTS))()
    count = _CHUNK_EVENTS
    while count == _CHUNK_EVENTS:
        count = library().memfit_drain(number(device), chunk, _CHUNK_EVENTS, ctypes.byref(dropped))
        words.frombytes(ctypes.string_at(chunk, count * EVENT_WORDS * words.itemsize))
    return words, dropped.value


def live_blocks(device: int | None = None) -> list[tuple[int, int, int]]:
    """Address, size and label of each."""
    count = 0
    while True:
        # Other threads may allocate between the calls.
        room = count + 256
        words = (ctypes.c_uint64 * (3 * room))()
        count = library().memfit_live_blocks(number(device), words, room)
        if count <= room:
            return list(zip(words[0 : 3 * count : 3], words[1 : 3 * count : 3], words[2 : 3 * count : 3]))
