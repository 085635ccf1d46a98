"""Recognises running out of memory in its many wordings, and reports that nothing fits."""

from __future__ import annotations

import re

import torch

from . import _core

_WORDINGS = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( error:| driver error:)? out of memory"
    r"|_STATUS_ALLOC_FAILED|_ALLOCATION_FAILED|Allocation on device"
    # cuDNN says these when no algorithm's workspace could be allocated.
    r"|unable to find an engine|Unable to find a valid cuDNN algorithm"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
)
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+ (?:bytes|[KMGT]iB))")


class DoesNotFitError(torch.cuda.OutOfMemoryError):
    """Even the smallest batch runs out of memory.

    `shortfall_bytes` is the least further memory that it needs, or None if that is unknown.
    """

    def __init__(self, message: str, shortfall_bytes: int | None = None) -> None:
        super().__init__(message)
        self.shortfall_bytes = shortfall_bytes


class CannotSearch(ValueError):
    """No search is possible, for a reason on which `autobatch` falls back."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, says that memory ran out."""
    cause: BaseException | None = error
    # A chain can be made to loop.
    for _ in range(10):
        if cause is None:
            break
        if isinstance(cause, (torch.cuda.OutOfMemoryError, MemoryError)):
            return True
        if isinstance(cause, RuntimeError) and _WORDINGS.search(str(cause)):
            return True
        cause = cause.__cause__
    return False


def requested_bytes(error: BaseException) -> int:
    """The size of the request that failed, or 0 if the error does not say."""
    found = _REQUEST.search(str(error))
    try:
        return _core.parse_size(found[1]) if found else 0
    except ValueError:
        return 0
