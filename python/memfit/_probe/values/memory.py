"""The null GPU's memory as the CPU sees it, and how far each storage's bytes can be trusted.

Nothing here keeps a tensor or asks for its storage object. Either would raise a use count, and
autograd reads those counts when it decides between reusing a buffer and allocating one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from . import storages

_C: Any = torch._C

REAL = 0  # What a real card would hold.
GUESSED = 1  # Finite and in range, but made up, or computed from what was.
UNDECIDED = 2  # A guessed mask. If nothing in it is set, it is widened when it is counted.
ALL_SET = 3  # A guessed mask that stands for all true, and is too large to fill.

_CHUNK = 1 << 20
_MAX_CHUNKS = 512
_FIRST_ADDRESS = 4096

# Storage address to trust. What is missing is GUESSED.
_trust: dict[int, int] = {}
# Storage address to what else is known of its contents. The next write discards it.
notes: dict[int, object] = {}
# The chunks of device memory that large values have made resident in host RAM.
_resident: set[int] = set()
# Whether operators have run past the probe. Their results have the bytes and the trust of earlier tensors.
_has_unseen_writes = False


def _keys(*names: str) -> Any:
    sets = [_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names]
    return functools.reduce(lambda left, right: left | right, sets)


_INCLUDED = _keys("CPU")
_EXCLUDED = _keys("AutocastCPU", "AutocastCUDA", "AutogradFunctionality", "ADInplaceOrView", "BackendSelect")


def cpu_only() -> Any:
    """A context in which operators go straight to their CPU kernels. Use it on `view`s only."""
    return _C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)


def address(tensor: Tensor) -> int:
    offset: Any = tensor.storage_offset()
    return tensor.data_ptr() - offset * tensor.element_size() if offset else tensor.data_ptr()


def trust(tensor: Tensor) -> int:
    if not tensor.is_cuda:
        return REAL
    # An empty tensor has no address. If its size was guessed, that has had its caveat.
    if not tensor.numel():
        return REAL
    return GUESSED if _is_unseen(tensor) else _trust.get(address(tensor), GUESSED)


def tables() -> dict[str, Any]:
    """For the native kernel, which reads them."""
    return {
        "trust": _trust,
        "notes": notes,
        "marked": storages.marked,
        "storage_address": _C._storage_address,
    }


def blanks_lazily() -> bool:
    """Whether a result that is not computed may stay as it lies, until `settle` looks at it."""
    return _has_unseen_writes and has_room()


def expect_unseen_writes() -> None:
    global _has_unseen_writes
    _has_unseen_writes = True


def _is_unseen(tensor: Tensor) -> bool:
    return _has_unseen_writes and not storages.is_marked(tensor)


def settle(tensors: list[Tensor]) -> None:
    """Makes zeros of the floats that were never given values, before any is read or partly written."""
    for tensor in tensors if _has_unseen_writes else ():
        if tensor.is_cuda and not storages.is_marked(tensor) and tensor.numel():
            _drop(address(tensor))
            if not (tensor.is_floating_point() or tensor.is_complex()):
                continue
            if tensor.is_inference():
                _clear(address(tensor), tensor.untyped_storage().nbytes())
            else:
                base = tensor._base
                zero(base if base is not None and address(base) == address(tensor) else tensor)


def is_guessed_float(tensor: Tensor) -> bool:
    """Whether nothing at all is known of a tensor of floats."""
    key = address(tensor) if tensor.storage_offset() else tensor.data_ptr()
    return key not in _trust and key not in notes and tensor.is_floating_point() and tensor.is_cuda


def blank(tensor: Tensor) -> None:
    """Makes a result that is not computed a guess of zero. Most results come by here."""
    if blanks_lazily() and tensor.is_floating_point() and _is_unseen(tensor):
        pass  # `settle` does it, if the result is ever looked at.
    elif tensor.is_floating_point() and _is_strewn(tensor):
        _clear(tensor.data_ptr(), span(tensor))
        forget([tensor])
    elif (
        not (tensor.is_floating_point() and tensor.is_cuda and tensor.is_contiguous())
        or tensor.storage_offset()
    ):
        zero(tensor)
        forget([tensor])
    elif start := tensor.data_ptr():
        _clear(start, tensor.nbytes)
        if start in _trust or start in notes:
            _drop(start)


def _is_strewn(tensor: Tensor) -> bool:
    """Whether it is a column of a large tensor without values, whose every page a write would touch."""
    if tensor.is_contiguous() or not tensor.is_cuda or (size := span(tensor)) < 2 * _CHUNK:
        return False
    start = tensor.data_ptr()
    return _resident.isdisjoint(range(-(-start // _CHUNK), (start + size) // _CHUNK))


def forget(tensors: list[Tensor]) -> None:
    """Makes guesses of tensors that were written but not computed, such as all of a model's weights."""
    for tensor in tensors:
        if not tensor.is_floating_point():
            set_trust(tensor, GUESSED if tensor.is_complex() else UNDECIDED)
        elif notes or tensor.storage_offset() or tensor.data_ptr() in _trust:
            _drop(address(tensor))


def _drop(key: int) -> None:
    _trust.pop(key, None)
    notes.pop(key, None)


def is_known(storage_address: int) -> bool:
    return storage_address in _trust


def set_trust(tensor: Tensor, level: int) -> None:
    """Sets the trust in the whole of a tensor's storage, whose bytes then stay as they are."""
    key = address(tensor)
    _drop(key)
    if tensor.is_cuda:
        storages.mark(tensor)
        if level != GUESSED:
            _trust[key] = level


def whole_bytes(tensor: Tensor) -> int:
    """Of the tensor that it is a view of."""
    if tensor.is_inference():
        # These do not know that they are views. They never meet autograd, so the count is harmless.
        return tensor.untyped_storage().nbytes()
    return tensor.nbytes if tensor._base is None else tensor._base.nbytes


def merge_trust(tensor: Tensor, level: int) -> None:
    """Records a write that may cover only part of a storage."""
    if not tensor.is_cuda or not tensor.numel():
        return
    size = whole_bytes(tensor)
    before = trust(tensor)
    if tensor.nbytes >= size:
        set_trust(tensor, level)
    elif level != REAL or before == REAL:
        set_trust(tensor, max(level, min(before, UNDECIDED)))
    else:
        # An empty tensor that is filled column by column is real once the columns add up.
        pieces = notes.get(address(tensor))
        if not isinstance(pieces, _Pieces):
            pieces = notes[address(tensor)] = _Pieces()
        pieces.add(tensor)
        storages.mark(tensor)
        if pieces.size >= size:
            set_trust(tensor, REAL)


class _Pieces:
    """The distinct parts of a storage that have been given real values."""

    def __init__(self) -> None:
        self.size = 0
        self._seen: set[object] = set()

    def add(self, tensor: Tensor) -> None:
        piece = (tensor.data_ptr(), tensor.shape, tensor.stride())
        if piece not in self._seen:
            self._seen.add(piece)
            self.size += tensor.nbytes


@functools.cache
def _address_space(dtype: torch.dtype) -> Tensor:
    storage = _C._construct_storage_from_data_pointer(_FIRST_ADDRESS, torch.device("cpu"), 1 << 57)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def view(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes. It does not keep them alive, and must not be reshaped in place."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if storages.debts:
        catch_up(tensor)
    twin = alias(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    return twin.conj() if tensor.is_conj() else twin


def layout(tensor: Tensor) -> storages.Layout:
    return storages.Layout(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def catch_up(tensor: Tensor) -> None:
    """Writes the values that were postponed for a tensor's storage."""
    debt = storages.take_debt(tensor) if tensor.is_cuda and tensor.numel() else None
    if debt is not None and debt.address == address(tensor):
        # A CPU kernel may refuse a guess, as in a division by zero. The zeros then stay.
        with cpu_only(), contextlib.suppress(RuntimeError):
            debt.write(alias(*debt.layout))


# A step's tensors lie where those of the step before did.
@functools.lru_cache(maxsize=4096)
def alias(start: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    return _address_space(dtype).as_strided(shape, strides, (start - _FIRST_ADDRESS) // dtype.itemsize)


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    strides = tensor.stride()
    return (sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.element_size()


@functools.cache
def _memset() -> Any:
    function = ctypes.PyDLL(None).cuMemsetD8_v2
    function.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]
    return function


def zero(tensor: Tensor) -> bool:
    """Zeroes a device tensor at no cost in host RAM. False if that also cleared its neighbours."""
    size = span(tensor)
    if not size or not tensor.is_cuda:
        return True
    if storages.debts:
        catch_up(tensor)
    if size > tensor.nbytes and tensor.nbytes <= _CHUNK:
        with cpu_only():
            view(tensor).zero_()
        return True
    _clear(tensor.data_ptr(), size)
    return size <= tensor.nbytes


def _clear(start: int, size: int) -> None:
    _memset()(start, 0, size)
    if _resident and size >= _CHUNK:
        _resident.difference_update(range(-(-start // _CHUNK), (start + size) // _CHUNK))


def is_untouched(tensor: Tensor) -> bool:
    """Whether a large tensor has had no large value written to it."""
    middle = (tensor.data_ptr() + tensor.nbytes // 2) // _CHUNK
    return tensor.nbytes >= _CHUNK // 4 and middle not in _resident


def has_room() -> bool:
    """Whether host RAM can do without the chunks that zeroing results would give back."""
    return len(_resident) < _MAX_CHUNKS // 2


def claim(tensor: Tensor) -> bool:
    """Whether host RAM can be spared for writing `tensor`. If so, it is counted as spent."""
    if tensor.nbytes < _CHUNK // 4 or not tensor.is_cuda:
        return True
    start = tensor.data_ptr()
    chunks = range(start // _CHUNK, (start + span(tensor) - 1) // _CHUNK + 1)
    if len(_resident.union(chunks)) > _MAX_CHUNKS:
        return False
    _resident.update(chunks)
    return True
