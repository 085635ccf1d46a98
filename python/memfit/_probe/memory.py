"""Reads PyTorch's allocator, or memfit's pool: its peaks, its requests, and the moment it runs out."""

from __future__ import annotations

import array
import os
from collections.abc import Callable
from typing import Any

import torch

from . import channel, ending, pool
from .pool import job, trial

_C: Any = torch._C
_PEAKS = {
    "peak_requested_bytes": "requested_bytes",
    "peak_allocated_bytes": "allocated_bytes",
    "peak_reserved_bytes": "reserved_bytes",
}
# Each event becomes a Python dict when it is read, so this bounds the probe's own memory.
_MOST_EVENTS = 600_000
_ACTIONS = {"alloc": 0, "free_completed": 1, "segment_free": 2, "segment_unmap": 2, "segment_map": 3}

_peaks_before_reset: dict[int, dict[str, int]] = {}
_start_callbacks: list[Callable[[], None]] = []
_on_refusal: Callable[[int], None] | None = None


def on_host() -> bool:
    """Whether the memory to measure is the host pool's, as with `--device cpu`."""
    return bool(channel.setting("host_pool"))


def _on_pool() -> bool:
    return on_host() or job.ON_CUDA


def _pool_device() -> int | None:
    return None if on_host() else _fullest_device()


def install() -> None:
    if on_host():
        return
    reset_peaks = _C._cuda_resetPeakMemoryStats

    def remember_then_reset(device: int) -> None:
        _peaks_before_reset[device] = _device_peaks(device)
        reset_peaks(device)

    def on_cuda_start() -> None:
        for callback in _start_callbacks:
            callback()

    _C._cuda_resetPeakMemoryStats = remember_then_reset
    cuda: Any = torch.cuda
    cuda._lazy_call(on_cuda_start)


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """On the host there is nothing to wait for: it is called now, and again in a forked trial."""
    if on_host():
        callback()
        channel.on_connect(callback)
    else:
        _start_callbacks.append(callback)


def on_out_of_memory(callback: Callable[[int], None]) -> None:
    """Calls `callback(requested_bytes)` before PyTorch raises, so a job cannot hide the error."""
    global _on_refusal
    if _on_pool():
        _on_refusal = callback
    elif watches_out_of_memory():
        _C._cuda_attach_out_of_memory_observer(lambda _device, requested, *_: callback(requested))


def check_refusals() -> None:
    """The pool never calls Python, so its refusals are looked for as each phase begins, and at the end."""
    global _on_refusal
    if _on_refusal is not None and in_use():
        figures = pool.statistics(_pool_device())
        if figures.refusals:
            callback, _on_refusal = _on_refusal, None
            callback(figures.refused_bytes)


def watches_out_of_memory() -> bool:
    """Other allocators than these two have no observers and no history."""
    return _on_pool() or bool(_C._cuda_getAllocatorBackend() == "native")


def record_requests() -> None:
    if _on_pool():
        trial.record(_MOST_EVENTS, _pool_device())
        ending.before_end(_save_pool_requests)
    elif watches_out_of_memory():
        torch.cuda.memory._record_memory_history("all", None, "python", _MOST_EVENTS)
        ending.before_end(lambda _stopped: _save_requests())


def in_use() -> bool:
    """Whether this process, and not the parent that forked it, has started CUDA."""
    cuda: Any = torch.cuda
    return trial.is_jobs_process() if on_host() else bool(cuda.is_initialized())


def live_bytes() -> int:
    if on_host():
        return pool.statistics().requested_bytes
    return _statistic(_statistics(_fullest_device()), "requested_bytes", "current") if in_use() else 0


def bytes_ever_requested() -> int | None:
    """None on the pool, which keeps no such count."""
    if _on_pool():
        return None
    return _statistic(_statistics(_fullest_device()), "requested_bytes", "allocated") if in_use() else 0


def peak_bytes() -> int:
    return peaks()["peak_requested_bytes"] if in_use() else 0


def peaks() -> dict[str, int]:
    if on_host():
        figures = pool.statistics()
        return dict(
            zip(_PEAKS, (figures.peak_requested_bytes, figures.peak_live_bytes, figures.peak_held_bytes))
        )
    return _device_peaks(_fullest_device())


def _fullest_device() -> int:
    devices = range(_C._cuda_getDeviceCount())
    return max(devices, key=lambda device: _device_peaks(device)["peak_reserved_bytes"], default=0)


def _statistics(device: int) -> dict[str, Any]:
    try:
        return dict(_C._cuda_memoryStats(device))
    except RuntimeError:
        return {}


def _statistic(statistics: dict[str, Any], name: str, moment: str) -> int:
    return int(statistics.get(name, {}).get("all", {}).get(moment, 0))


def _device_peaks(device: int) -> dict[str, int]:
    statistics, earlier = _statistics(device), _peaks_before_reset.get(device, {})
    return {
        key: max(_statistic(statistics, name, "peak"), earlier.get(key, 0)) for key, name in _PEAKS.items()
    }


def _save_requests() -> None:
    """Writes action, address, size and stream of each event as 64-bit words."""
    if not in_use():
        return
    device = _fullest_device()
    traces = torch.cuda.memory._snapshot()["device_traces"]
    events = traces[device] if device < len(traces) else []
    if len(events) >= _MOST_EVENTS:
        return
    # A release just before a new segment may be the allocator's own, made because the card was full.
    was_full = _statistics(device).get("num_alloc_retries", 0) > 0
    words = array.array("Q")
    for event in events:
        if was_full and event["action"] in ("segment_alloc", "segment_map"):
            while words and words[-4] == _ACTIONS["segment_free"]:
                del words[-4:]
        if event["action"] in _ACTIONS:
            words.extend((_ACTIONS[event["action"]], event["addr"], event["size"], event["stream"]))
    _send_requests(words)


def _save_pool_requests(_stopped: bool) -> None:
    words = trial.requests(_pool_device()) if in_use() else None
    if words:
        _send_requests(words)


def _send_requests(words: array.array[int]) -> None:
    name = f"requests-{os.getpid()}.bin"
    with open(channel.path(name), "wb") as file:
        words.tofile(file)
    channel.send("requests", file=name, oldest_segment_first=torch.__version__ >= "2.13")
