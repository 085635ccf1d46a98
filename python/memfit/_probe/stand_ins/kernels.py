"""What a stand-in launches in the place of a kernel. It computes nothing, and is opaque to compilers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .. import integrations
from ..values import memory

Tensors = Sequence[Optional[Tensor]]
_Scratch = Callable[..., Sequence[int]]

_scratch_of: dict[str, _Scratch] = {}
_GIVES_VALUES = integrations.gives_values()


def kernel(scratch: _Scratch) -> Callable[..., None]:
    """Makes `launch(reads, writes, *numbers)` of `scratch(*reads, *numbers)`, which gives sizes in bytes.

    Buffers of those sizes live as long as the launch.
    """
    name = f"{scratch.__module__}.{scratch.__name__}"
    _scratch_of[name] = scratch

    def launch(reads: Tensors, writes: Tensors, *numbers: int) -> None:
        torch.ops.memfit.launch(name, list(reads), [it for it in writes if it is not None], list(numbers))

    return launch


def _launch(name: str, reads: Tensors, writes: Sequence[Tensor], numbers: Sequence[int]) -> None:
    sizes = _scratch_of[name](*reads, *numbers)
    buffers = [writes[0].new_empty(size, dtype=torch.uint8) for size in sizes]
    for tensor in writes if _GIVES_VALUES else ():
        memory.blank(tensor)
    del buffers


# With `custom_op`, the first call would spend seconds on importing the compiler.
_library: Any = torch.library.Library("memfit", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("launch(str name, Tensor?[] reads, Tensor(a!)[] writes, SymInt[] numbers) -> ()")
_library.impl("launch", _launch, "CUDA")
_library.impl("launch", lambda *_: None, "Meta")


@kernel
def plain(*_: object) -> list[int]:
    return []


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def processors(tensor: Tensor) -> int:
    return int(torch.cuda.get_device_properties(tensor.device).multi_processor_count)


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.empty_like(tensor)


def with_whole_rows(tensor: Tensor) -> Tensor:
    """Kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
