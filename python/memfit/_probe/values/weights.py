"""Keeps a large model's weights out of host RAM while it is built, loaded and cast.

Their values are dropped on the way to the null GPU, so no allocation can depend on them. While
a model is being loaded or converted, copies of large float tensors give untouched pages instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.patches import wrap, wrap_class_method
from .initialisers import drop_pages

# The null GPU drops the values of larger float copies too.
_LARGE_BYTES = 1 << 20
_LARGE_FILE_BYTES = 1 << 30
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}

_lock = threading.Lock()
_loaders = 0
_started = time.time()


def install() -> None:
    for name in ("_apply", "load_state_dict"):
        skip_in(torch.nn.Module, name)
    torch.load = _mapping_large_files(torch.load)


def skip_in_from_pretrained(model_class: Any) -> None:
    wrap_class_method(model_class, "from_pretrained", _while_loading)


def skip_in(owner: Any, name: str) -> None:
    wrap(owner, name, _while_loading)


def _while_loading(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _copies_skipped():
        return function(*args, **kwargs)


@contextlib.contextmanager
def _copies_skipped() -> Iterator[None]:
    """For all threads, since loaders read weights in a pool."""
    global _loaders
    with _lock:
        _loaders += 1
        if _loaders == 1:
            for name, method in _STAND_INS.items():
                setattr(Tensor, name, method)
    try:
        yield
    finally:
        with _lock:
            _loaders -= 1
            if _loaders == 0:
                for name in _STAND_INS:
                    delattr(Tensor, name)


def _is_weight(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and tensor.nbytes > _LARGE_BYTES
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _blank_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    blank = torch.empty_like(tensor, dtype=dtype)
    drop_pages(blank)
    return blank


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    real: Any = torch._C.TensorBase.to
    if _is_weight(tensor) and "copy" not in kwargs and len(args) <= 3:
        parse: Any = torch._C._nn._parse_to
        device, dtype, non_blocking, _ = parse(*args, **kwargs)
        moves = device is not None and device.type != "cpu"
        if moves or dtype not in (None, tensor.dtype):
            # A blocking upload casts on the host. Any other casts on the device, through a temporary.
            tensor = _blank_like(tensor, tensor.dtype if dtype is None or (moves and non_blocking) else dtype)
    result: Tensor = real(tensor, *args, **kwargs)
    return result


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if _is_weight(source):
        if _is_weight(target) and target.shape == source.shape and target.is_contiguous():
            if drop_pages(target):
                return target
        elif target.is_cuda and target.dtype != source.dtype and not non_blocking:
            source = _blank_like(source, target.dtype)
    return torch._C.TensorBase.copy_(target, source, non_blocking)


def _cast(dtype: torch.dtype) -> Callable[..., Tensor]:
    return lambda tensor, **options: _to(tensor, dtype, **options)


_STAND_INS: dict[str, Any] = {
    "to": _to,
    "copy_": _copy,
    **{name: _cast(dtype) for name, dtype in _CASTS.items()},
}


def _mapping_large_files(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def mapping_load(f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, (str, os.PathLike)) and kwargs.get("mmap") is None and _is_old_and_large(f):
            f, kwargs["mmap"] = os.fspath(f), True
        return load(f, *args, **kwargs)

    return mapping_load


def _is_old_and_large(path: str | os.PathLike[str]) -> bool:
    """A file that the job wrote itself could be written again, under the mapping."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    return status.st_size > _LARGE_FILE_BYTES and status.st_mtime < _started and zipfile.is_zipfile(path)
