"""Makes the pool PyTorch's CUDA allocator, and keeps `torch.cuda`'s statistics working under it."""

from __future__ import annotations

from typing import Any

import torch

from .. import pool
from .library import AttachError, address_of, check, library

_C: Any = torch._C
_HOOKS = {
    "set_record_stream_fn": "cuda_record_stream",
    "set_reset_fn": "cuda_empty_cache",
    "set_memory_fraction_fn": "cuda_set_fraction",
    "set_begin_allocate_to_pool": "cuda_refuse_capture",
}


def install() -> None:
    if torch.version.cuda is None:
        raise AttachError(f"--allocator memfit needs a CUDA build, and torch {torch.__version__} is not one")
    check(library().memfit_attach_cuda())
    try:
        allocator = _C._cuda_customAllocator(address_of("cuda_allocate"), address_of("cuda_free"))
        for setter, function in _HOOKS.items():
            getattr(allocator, setter)(address_of(function))
        _C._cuda_changeCurrentAllocator(allocator)
    except (AttributeError, RuntimeError) as error:
        raise AttachError(str(error)) from error
    _answer_for_statistics()


def _answer_for_statistics() -> None:
    """PyTorch raises for these under any pluggable allocator, and trainers call them at every step."""
    fractions: dict[int, float] = {}
    set_fraction = _C._cuda_setMemoryFraction

    def remember_fraction(fraction: float, device: int) -> None:
        set_fraction(fraction, device)
        fractions[device] = fraction

    replacements = {
        "_cuda_memoryStats": _memory_stats,
        "_cuda_resetPeakMemoryStats": pool.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": lambda _device: None,
        "_cuda_setMemoryFraction": remember_fraction,
        "_cuda_getMemoryFraction": lambda device: fractions.get(device, 1.0),
        "_accelerator_getDeviceStats": _memory_stats,
        "_accelerator_resetPeakStats": pool.reset_peaks,
        "_accelerator_resetAccumulatedStats": lambda _device: None,
    }
    for name, function in replacements.items():
        if hasattr(_C, name):
            setattr(_C, name, function)


def _memory_stats(device: int) -> dict[str, Any]:
    """In the native allocator's shape. What the pool does not count is 0."""

    def figure(current: int = 0, peak: int = 0) -> dict[str, int]:
        return {"current": current, "peak": peak, "allocated": 0, "freed": 0}

    def by_size(current: int = 0, peak: int = 0) -> dict[str, dict[str, int]]:
        return {"all": figure(current, peak), "large_pool": figure(current, peak), "small_pool": figure()}

    now = pool.statistics(device)
    return {
        "requested_bytes": by_size(now.requested_bytes, now.peak_requested_bytes),
        "allocated_bytes": by_size(now.live_bytes, now.peak_live_bytes),
        "active_bytes": by_size(now.live_bytes, now.peak_live_bytes),
        "reserved_bytes": by_size(now.held_bytes, now.peak_held_bytes),
        "allocation": by_size(now.blocks),
        "active": by_size(now.blocks),
        **{name: by_size() for name in ("segment", "inactive_split", "inactive_split_bytes")},
        **{name: figure() for name in ("oversize_allocations", "oversize_segments")},
        **dict.fromkeys(("num_alloc_retries", "num_sync_all_streams"), 0),
        **dict.fromkeys(("num_device_alloc", "num_device_free", "num_oom_rejections"), 0),
        "num_ooms": now.refusals,
        "max_split_size": -1,
    }
