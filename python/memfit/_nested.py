"""Takes apart and rebuilds nested batches: mappings, tuples, lists and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any


def parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, position or field. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuilt(container: Any, contents: dict[Any, Any]) -> Any:
    """A container of the same type with other contents."""
    if isinstance(container, MutableMapping):
        result = copy.copy(container)
        for key, value in contents.items():
            result[key] = value
        return result
    if isinstance(container, Mapping):
        return contents
    if isinstance(container, (tuple, list)):
        return getattr(container, "_make", type(container))(list(contents.values()))
    result = copy.copy(container)
    for name, value in contents.items():
        # This passes a frozen dataclass's guard.
        object.__setattr__(result, name, value)
    return result


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    contents = parts(value)
    if contents is None:
        return function(value)
    return rebuilt(value, {key: mapped(function, part) for key, part in contents.items()})


def leaves(value: Any) -> Iterator[Any]:
    contents = parts(value)
    if contents is None:
        yield value
    else:
        for part in contents.values():
            yield from leaves(part)
