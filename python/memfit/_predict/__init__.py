"""Inference that builds no graph, keeps nothing on the device, and outlives running out of memory."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._arguments import optional_number, usable_device, whole_number
from .._messages import Progress
from . import batches
from .rows import Layout, Table
from .runner import Runner, device_of, evaluating, placed


@dataclass(frozen=True, eq=False)
class Predictions:
    """Results on the CPU, which unpack as `outputs, targets`. `indices` has each row's place in the data."""

    outputs: Any
    targets: Any
    indices: torch.Tensor

    def __iter__(self) -> Iterator[Any]:
        return iter((self.outputs, self.targets))


def predict(
    model: Callable[..., Any],
    data: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    lengths: Iterable[int] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    device: torch.device | str | int | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    target_key: str | int | None = "auto",
    batch_dim: int | None = None,
    progress: bool = True,
) -> Predictions:
    """Runs `model` over `data` in eval mode, and returns its outputs and the targets in the data's order.

    `data` is a loader or an iterable of batches; or samples, which are batched by `batch_size`, or by
    length under `max_tokens`. `forward(model, batch)` replaces the call of the model. A batch that runs
    out of memory is split, and `DoesNotFitError` is raised if one sample does.
    """
    source = _read(data, batch_size, max_tokens, lengths, collate_fn, batch_dim)
    run = _Run(model, source, device, forward, target_key, progress)
    tables = [Table(run.layout, name, source.samples or 0) for name in ("outputs", "targets")]
    indices = array.array("q")
    with evaluating(model), contextlib.closing(run.results()) as results:
        for result in results:
            for table, part in zip(tables, result):
                table.add(part, len(result.indices))
            indices.extend(result.indices.tolist())
    if not indices:
        return Predictions(torch.empty(0), None, torch.empty(0, dtype=torch.int64))
    places, order = torch.frombuffer(indices, dtype=torch.int64), None
    if not bool((places[1:] > places[:-1]).all()):
        # A sampler may repeat a sample to give all ranks equally many steps.
        row_of = {index: row for row, index in enumerate(indices)}
        order = [row_of[index] for index in sorted(row_of)]
        places = places[order]
    return Predictions(tables[0].joined(order), tables[1].joined(order), places)


def predict_batches(
    model: Callable[..., Any],
    data: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    lengths: Iterable[int] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    device: torch.device | str | int | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    target_key: str | int | None = "auto",
    batch_dim: int | None = None,
    progress: bool = True,
) -> Iterator[Predictions]:
    """Like `predict`, but yields each batch's results as they come and keeps none.

    Between batches, the model's mode and autograd are the caller's own.
    """
    source = _read(data, batch_size, max_tokens, lengths, collate_fn, batch_dim)
    results = _Run(model, source, device, forward, target_key, progress).results()

    def stream() -> Iterator[Predictions]:
        with contextlib.closing(results):
            while True:
                with evaluating(model):
                    result = next(results, None)
                if result is None:
                    return
                yield result

    return stream()


def _read(
    data: Any, batch_size: Any, max_tokens: Any, lengths: Any, collate_fn: Any, batch_dim: Any
) -> batches.Batches:
    sizes = optional_number("batch_size", batch_size), optional_number("max_tokens", max_tokens)
    dim = None if batch_dim is None else whole_number("batch_dim", batch_dim, least=0)
    return batches.read(data, *sizes, lengths, collate_fn, dim)


class _Run:
    def __init__(
        self,
        model: Any,
        source: batches.Batches,
        device: torch.device | str | int | None,
        forward: Callable[[Any, Any], Any] | None,
        target_key: str | int | None,
        progress: bool,
    ) -> None:
        if forward is None and not callable(model):
            raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
        self.layout = Layout(source.batch_dim)
        self._model, self._source, self._shows_progress = model, source, progress
        self._device = (device_of(model) or torch.device("cpu")) if device is None else usable_device(device)
        self._runner = Runner(model, self._device, self.layout, forward, target_key)

    def results(self) -> Generator[Predictions, None, None]:
        progress = Progress(self._source.samples, self._shows_progress)
        with placed(self._model, self._device), contextlib.closing(progress):
            reset = getattr(self._model, "reset", None)
            # A layer may be named so too, as a GRU's gate is.
            if callable(reset) and not isinstance(reset, torch.nn.Module):
                reset()
            done = 0
            for batch, known in self._source.items:
                indices = range(done, 1 << 62) if known is None else known
                for outputs, targets, size in self._runner.pieces(batch, indices):
                    places, indices = indices[:size], indices[size:]
                    done += size
                    progress.advance(size)
                    yield Predictions(outputs, targets, torch.tensor(places, device="cpu"))
                if known is not None and indices:
                    raise ValueError(
                        f"a batch of {len(known)} samples was collated into fewer rows; set batch_dim"
                    )
