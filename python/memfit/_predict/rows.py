"""Finds the samples within nested batches, to split them, copy them out and join them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _nested

Path = tuple[Any, ...]


class Layout:
    """Tells the lists that have an item for each sample from those that are only structure."""

    def __init__(self, batch_dim: int) -> None:
        self._batch_dim = batch_dim
        # The first batch decides, so that a later one whose size happens to match changes nothing.
        self._by_sample: dict[Path, bool] = {}
        self._inputs_are_lists = False

    def dim(self, tensor: torch.Tensor) -> int:
        return min(self._batch_dim, tensor.ndim - 1)

    def has_rows(self, value: Any, count: int) -> bool:
        if isinstance(value, torch.Tensor):
            return value.ndim > 0 and value.shape[self.dim(value)] == count
        return isinstance(value, (list, tuple)) and len(value) == count

    @staticmethod
    def is_list_of_samples(batch: Any) -> bool:
        """Whether a whole batch is a list of texts or numbers, and not one of inputs and targets."""
        plain = (str, bytes, numbers.Number)
        return isinstance(batch, (list, tuple)) and all(isinstance(item, plain) for item in batch)

    def count(self, batch: Any) -> int:
        """The number of samples, from the first tensor outside any inner list, or else the first list."""
        if self.is_list_of_samples(batch):
            return len(batch)
        fields = list((_nested.parts(batch) or {0: batch}).values())
        while fields:
            for field in fields:
                if isinstance(field, torch.Tensor) and field.ndim > 0:
                    return field.shape[self.dim(field)]
            inner = [_nested.parts(field) for field in fields if not _is_list(field)]
            lists = [field for field in fields if _is_list(field)]
            fields = [part for parts in inner if parts for part in parts.values()]
            if lists and not fields:
                self._inputs_are_lists = True
                return len(lists[0])
        raise TypeError(
            f"found no tensor or list in a batch of type {type(batch).__name__}; "
            "if the data holds single samples, pass batch_size"
        )

    def mapped(self, function: Callable[[Path, Any], Any], value: Any, count: int, path: Path) -> Any:
        """Calls `function` on each tensor, list by sample, or other leaf."""
        contents = _nested.parts(value)
        if contents is None or (_is_list(value) and self._is_by_sample(value, count, path)):
            return function(path, value)
        return _nested.rebuilt(
            value, {key: self.mapped(function, part, count, (*path, key)) for key, part in contents.items()}
        )

    def _is_by_sample(self, items: Sequence[Any], count: int, path: Path) -> bool:
        if path not in self._by_sample:
            tensors = [leaf for leaf in _nested.leaves(items) if isinstance(leaf, torch.Tensor)]
            batched = bool(tensors) and all(self.has_rows(tensor, count) for tensor in tensors)
            # A loader makes the batch itself a list, of inputs and targets.
            is_pair = path == ("batch",) and not self.is_list_of_samples(items)
            self._by_sample[path] = (
                len(items) == count and not is_pair and (self._inputs_are_lists or not batched)
            )
        return self._by_sample[path]

    def sliced(self, batch: Any, count: int, start: int, stop: int) -> Any:
        """Some of the samples. What the samples share goes along whole."""

        def cut(_: Path, value: Any) -> Any:
            if not self.has_rows(value, count):
                return value
            if isinstance(value, torch.Tensor):
                return value.narrow(self.dim(value), start, stop - start).contiguous()
            return value[start:stop]

        return batch if stop - start == count else self.mapped(cut, batch, count, ("batch",))

    def copied_out(self, value: Any, count: int, name: str) -> Any:
        """A copy on the CPU with one row for each sample, which keeps nothing else alive."""

        def copy(path: Path, leaf: Any) -> Any:
            leaf = as_tensor(leaf)
            if isinstance(leaf, numbers.Number):
                leaf = torch.tensor(leaf)
            if isinstance(leaf, torch.Tensor) and leaf.ndim == 0:
                leaf = leaf.expand(count)
            if leaf is not None and not self.has_rows(leaf, count):
                found = (
                    f"has shape {tuple(leaf.shape)}"
                    if isinstance(leaf, torch.Tensor)
                    else f"is a {type(leaf).__name__}"
                )
                raise ValueError(
                    f"{describe(path)} {found}, not one entry for each of the batch's {count} samples; "
                    + (
                        "pass target_key=None to skip the targets"
                        if name == "targets"
                        else "pass forward= to return only what you need, or set batch_dim"
                    )
                )
            return _nested.mapped(_compact, list(leaf) if isinstance(leaf, tuple) else leaf)

        return self.mapped(copy, value, count, (name,))


def _is_list(value: Any) -> bool:
    """Collating leaves texts and dicts in tuples. Any other tuple is structure."""
    if type(value) is tuple and value:
        return all(isinstance(item, (str, bytes)) for item in value) or all(
            isinstance(item, Mapping) for item in value
        )
    return isinstance(value, list)


def as_tensor(value: Any) -> Any:
    """A tensor for a numpy array of numbers, and anything else as it is."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind is None or not hasattr(value, "tolist"):
        return value
    return torch.as_tensor(value.copy()) if kind in "biufc" else value.tolist()


def _compact(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
    return dense.to("cpu", copy=True, memory_format=torch.contiguous_format)


def describe(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


class Column:
    """One field of all the results: a tensor while the rows agree in shape, and otherwise a list.

    Rows go into one buffer, since many small tensors kept between large passing ones fragment the heap.
    """

    def __init__(self, layout: Layout, expected_rows: int) -> None:
        self._layout = layout
        self._expected_rows = expected_rows
        self._buffer: torch.Tensor | None = None
        self._items: list[Any] = []
        self.rows = 0

    def add(self, part: Any, count: int) -> None:
        if isinstance(part, torch.Tensor):
            part = part.movedim(self._layout.dim(part), 0)
            buffer = part[:0] if self._buffer is None else self._buffer
            if not self._items and (buffer.shape[1:], buffer.dtype) == (part.shape[1:], part.dtype):
                self._append(buffer, part)
                return
        if self._buffer is not None:
            self._items, self._buffer = [row.clone() for row in self._buffer[: self.rows]], None
        if isinstance(part, torch.Tensor):
            part = [row.clone() for row in part]
        self._items.extend([None] * count if part is None else part)
        self.rows += count

    def _append(self, buffer: torch.Tensor, part: torch.Tensor) -> None:
        end = self.rows + len(part)
        if end > len(buffer):
            # Only a second batch of the same shape suggests that all the rest will follow.
            room = (
                self._expected_rows if self.rows and end <= self._expected_rows else max(end, 2 * self.rows)
            )
            earlier, buffer = buffer[: self.rows], part.new_empty((min(room, 8 * end), *part.shape[1:]))
            buffer[: self.rows] = earlier
        buffer[self.rows : end] = part
        self._buffer, self.rows = buffer, end

    def joined(self, order: list[int] | None) -> Any:
        if self._buffer is None:
            items = self._items if order is None else [self._items[row] for row in order]
            return items if any(item is not None for item in items) else None
        buffer, self._buffer = self._buffer, None
        if order is not None:
            buffer = buffer[order]
        elif self.rows < len(buffer):
            buffer = buffer[: self.rows].clone()
        return buffer.movedim(0, self._layout.dim(buffer)).contiguous()


class Table:
    """Joins the outputs, or the targets, of many batches in the structure of the first."""

    def __init__(self, layout: Layout, name: str, expected_rows: int) -> None:
        self._layout, self._name, self._expected_rows = layout, name, expected_rows
        self._columns: dict[Path, Column] = {}
        self._first: tuple[Any, int] | None = None

    def add(self, value: Any, count: int) -> None:
        fields: dict[Path, Any] = {}
        outline = self._layout.mapped(
            lambda path, part: fields.setdefault(path, part), value, count, (self._name,)
        )
        if self._first is None:
            self._first = outline, count
            self._columns = {path: Column(self._layout, self._expected_rows) for path in fields}
        if fields.keys() != self._columns.keys():
            odd = ", ".join(sorted(map(describe, fields.keys() ^ self._columns.keys())))
            raise ValueError(f"only some batches have {odd}; use predict_batches, which joins nothing")
        for path, part in fields.items():
            self._columns[path].add(part, count)

    def joined(self, order: list[int] | None) -> Any:
        if self._first is None:
            return None
        return self._layout.mapped(
            lambda path, _: self._columns[path].joined(order), *self._first, (self._name,)
        )
