"""Runs a model on one batch after another, in as many pieces as memory demands."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _nested
from .._errors import DoesNotFitError, is_out_of_memory
from .._sequences import Padded
from .rows import Layout, as_tensor

_TARGET_KEYS = ("labels", "label", "targets", "target")


def device_of(model: Any) -> torch.device | None:
    tensors = (
        itertools.chain(model.parameters(), model.buffers()) if isinstance(model, torch.nn.Module) else ()
    )
    return next((tensor.device for tensor in tensors if tensor.device.type != "meta"), None)


@contextlib.contextmanager
def placed(model: Any, device: torch.device) -> Iterator[None]:
    home = device_of(model)
    if home in (None, device):
        yield
        return
    try:
        model.to(device)
        yield
    finally:
        model.to(home)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Eval mode with no graph. Each module gets its own mode back, as a frozen layer needs."""
    modes = (
        [(module, module.training) for module in model.modules()]
        if isinstance(model, torch.nn.Module)
        else []
    )
    switches = any(training for _, training in modes)
    try:
        if switches:
            model.eval()
        # Inference mode would leave any tensor that the model caches unusable in training.
        with torch.no_grad():
            yield
    finally:
        if switches:
            model.train(modes[0][1])
            for module, training in modes:
                module.training = training


class Runner:
    def __init__(
        self,
        model: Any,
        device: torch.device,
        layout: Layout,
        forward: Callable[[Any, Any], Any] | None,
        target_key: str | int | None,
    ) -> None:
        self._model, self._device, self._layout = model, device, layout
        self._forward, self._target_key = forward, target_key
        # In elements of input and not in samples, so that short sequences still go in large batches.
        self._most_elements: int | None = None

    def pieces(self, batch: Any, indices: Sequence[int]) -> Iterator[tuple[Any, Any, int]]:
        """The outputs, targets and number of samples of each piece. `indices` name a failed sample."""
        batch = _nested.mapped(as_tensor, batch)
        count, start = self._layout.count(batch), 0
        if count > len(indices):
            raise ValueError(
                f"a batch of {len(indices)} samples was collated into {count} rows; set batch_dim"
            )
        elements = sum(leaf.numel() for leaf in _nested.leaves(batch) if isinstance(leaf, torch.Tensor))
        each = max(1, elements // max(count, 1))
        while start < count:
            size = count - start
            if self._most_elements is not None:
                size = min(size, max(1, self._most_elements // each))
            result = self._attempt(batch, count, start, size)
            if isinstance(result, str):
                gc.collect()
                torch.cuda.empty_cache()
                if size == 1:
                    raise DoesNotFitError(
                        f"sample {indices[start]} does not fit on {self._device} even alone; make it "
                        f"smaller, or use lower precision or more memory. The error was: {result}"
                    )
                self._most_elements = (size + 1) // 2 * each
                continue
            start += size
            yield (*result, size)

    def _attempt(self, batch: Any, count: int, start: int, size: int) -> tuple[Any, Any] | str:
        """On running out of memory this returns the message, since the error keeps its frames' tensors."""
        try:
            piece = self._layout.sliced(batch, count, start, start + size)
            inputs, targets = self._separate(piece)
            targets = self._layout.copied_out(targets, size, "targets")
            if self._forward is None:
                outputs = self._call(inputs)
            else:
                outputs = self._forward(self._model, self._moved(piece))
            return self._layout.copied_out(outputs, size, "outputs"), targets
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return str(error)

    def _moved(self, value: Any) -> Any:
        return _nested.mapped(
            lambda leaf: leaf.to(self._device) if isinstance(leaf, torch.Tensor) else leaf, value
        )

    def _separate(self, batch: Any) -> tuple[Any, Any]:
        """The model's arguments, as a tuple or a dict, and the targets."""
        fields, key = _nested.parts(batch), self._target_key
        is_sequence = isinstance(batch, (tuple, list))
        if fields is None or (is_sequence and self._layout.is_list_of_samples(batch)):
            return (batch,), None
        if key == "auto" and is_sequence:
            key = -1 if len(batch) > 1 and not isinstance(batch, Padded) else None
        elif key == "auto":
            key = next((name for name in _TARGET_KEYS if name in fields), None)
        if isinstance(key, int) and key < 0 and is_sequence:
            key += len(batch)
        if key is not None and key not in fields:
            raise ValueError(f"target_key={self._target_key!r} is not in the batch, which has {list(fields)}")
        targets = None if key is None else fields.pop(key)
        if isinstance(batch, Mapping):
            return fields, targets
        if not is_sequence:
            return (batch,), targets
        inputs = tuple(fields.values())
        unpacks = len(inputs) == 1 and isinstance(inputs[0], (Mapping, tuple))
        return inputs[0] if unpacks else inputs, targets

    def _call(self, inputs: Any) -> Any:
        inputs = self._moved(inputs)
        positional, named = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
        # A Hugging Face decoder would return its attention cache, which is no result.
        if hasattr(self._model, "main_input_name") and getattr(
            getattr(self._model, "config", None), "use_cache", False
        ):
            named.setdefault("use_cache", False)
        return self._model(*positional, **named)
