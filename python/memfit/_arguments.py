"""Checks the arguments that several functions of the API share."""

from __future__ import annotations

import operator
from typing import Any

import torch

from . import _core


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if not least <= number < 1 << 50:
        raise ValueError(
            f"{name} must be {'at least ' + str(least) if number < least else 'smaller'}, not {number}"
        )
    return number


def optional_number(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value)


def size_in_bytes(name: str, value: int | str | None) -> int | None:
    if not isinstance(value, str):
        return optional_number(f"{name}, in bytes or as text such as '4GiB',", value)
    try:
        return _core.parse_size(value)
    except ValueError as error:
        raise ValueError(f"{name}={value!r} is not a size: {error}") from None


def share(name: str, value: float) -> float:
    if not isinstance(value, (int, float)) or not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")
    return value


def usable_device(name: torch.device | str | int) -> torch.device:
    """The device with its index filled in, if this machine has it."""
    cards = torch.cuda.device_count()
    known = f"this machine has {', '.join(['cpu', *(f'cuda:{index}' for index in range(cards))])}"
    try:
        device = torch.device(f"cuda:{name}" if isinstance(name, int) else name)
    except (RuntimeError, TypeError):
        raise ValueError(f"unknown device {name!r}; {known}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "device_count") or (device.index or 0) >= backend.device_count():  # type: ignore[union-attr]
        raise ValueError(f"the device {name!r} is not available; {known}")
    if device.index is None:
        return torch.device(device.type, getattr(backend, "current_device", lambda: 0)())
    return device
