"""What a call returned, kept in a form from which the output of a skipped one is made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..learning import pace
from ..outline import CannotRebuild, rebuild
from ..values import memory

# Small results, such as a few probabilities, keep the values that they had. The rest are zeros, like any
# guess.
_MOST_VALUES = 256


class Part(NamedTuple):
    """One tensor of an output."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # The elements that it keeps alive, which are more for a view of something larger.
    room: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    values: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Part:
        room = max(memory.whole_bytes(tensor), memory.span(tensor)) // tensor.element_size()
        return cls(
            tuple(tensor.shape), tensor.stride(), room, tensor.dtype, tensor.device, tensor.requires_grad
        )

    def make(self) -> Tensor:
        tensor = torch.empty(self.room, dtype=self.dtype, device=self.device)
        memory.zero(tensor) if tensor.is_cuda else tensor.zero_()
        tensor.as_strided_(self.shape, self.strides)
        if self.values is not None:
            with memory.cpu_only():
                is_loss = not self.shape and self.dtype.is_floating_point
                memory.view(tensor).fill_(pace.loss()) if is_loss else memory.view(tensor).copy_(self.values)
        memory.set_trust(tensor, memory.GUESSED)
        return tensor


class Output(NamedTuple):
    # The output's containers, with one of `slots` for each tensor.
    frame: Any
    slots: list[Tensor]
    parts: list[Part]
    bytes: int
    # What the call left in use besides: the tensors that its graph saved.
    saved_bytes: int

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        if self.slots and self.frame is self.slots[0]:
            return tensors[0]
        made = dict(zip(map(id, self.slots), tensors))
        return rebuild(self.frame, lambda slot: made[id(slot)])

    def forms(self) -> list[Any]:
        return [part[:-1] for part in self.parts]


def tensors_of(output: Any) -> list[Tensor]:
    """In the order of an `Output`'s parts."""
    found: dict[int, Tensor] = {}
    rebuild(output, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def keep(output: Any, left_bytes: int) -> Output | None:
    """None if no stand-in will do. The job may size something by real whole numbers, such as lengths."""
    slots: dict[int, Tensor] = {}
    parts: list[Part] = []

    def take(tensor: Tensor) -> Tensor:
        is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_dense or tensor.is_nested:
            raise CannotRebuild
        if tensor.numel() and not tensor.is_floating_point() and memory.trust(tensor) == memory.REAL:
            raise CannotRebuild
        if id(tensor) not in slots:
            slots[id(tensor)], part = torch.empty(0, device="meta"), Part.of(tensor)
            if 0 < tensor.numel() <= _MOST_VALUES and 0 not in part.strides:
                memory.settle([tensor])
                with memory.cpu_only():
                    part = part._replace(values=memory.view(tensor.detach()).clone())
            parts.append(part)
        return slots[id(tensor)]

    try:
        frame = rebuild(output, take)
    except Exception:  # The job's own classes are copied here, and a call can always run instead.
        return None
    size = sum(part.room * part.dtype.itemsize for part in parts if part.device.type == "cuda")
    has_graph = any(part.requires_grad for part in parts)
    return Output(frame, list(slots.values()), parts, size, max(left_bytes - size, 0) if has_graph else 0)
