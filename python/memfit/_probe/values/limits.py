"""How large a tensor may be for its values to be computed, in elements."""

from __future__ import annotations

import torch
from torch import Tensor

SMALL = 4096
# Larger floats and bytes that come from the host are weights and images, which decide no size.
UPLOAD = 1 << 16
INTEGERS = 1 << 23
_REAL_BYTES = 64 << 20


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_cheap(tensor: Tensor, real: bool, random: bool = False) -> bool:
    """Real values are worth more than guesses: they give real sizes, as in label assignment."""
    count = tensor.numel()
    if count <= SMALL:
        return True
    if not real:
        return count <= INTEGERS and not is_float(tensor)
    if random and is_float(tensor):
        return count <= UPLOAD
    return tensor.nbytes <= _REAL_BYTES


def is_bulk_upload(source: Tensor) -> bool:
    is_bulk = is_float(source) or source.dtype in (torch.uint8, torch.int8)
    return is_bulk and not source.is_cuda and source.numel() > UPLOAD
