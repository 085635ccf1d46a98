"""Ends each pass through a data loader early, so that a short trial reaches the evaluation."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from . import channel, memory
from .growth import Growth
from .progress import Pass, Progress

_open_passes: weakref.WeakSet[_WatchedIterator] = weakref.WeakSet()


def is_iterating() -> bool:
    """Whether a pass is under way that will be cut short by itself."""
    return any(iterator._will_be_cut() for iterator in _open_passes)


def install(progress: Callable[[], Progress]) -> None:
    def watch(loader_class: type[DataLoader[Any]]) -> None:
        iterate = loader_class.__iter__

        @functools.wraps(iterate)
        def __iter__(self: DataLoader[Any]) -> Any:
            # A subclass may feed itself from its base class without end, as YOLO's loader does.
            if type(self).__iter__ is not __iter__:
                return iterate(self)
            return _WatchedIterator(self, iterate(self), progress())

        loader_class.__iter__ = __iter__  # type: ignore[method-assign]

    def __init_subclass__(subclass: type[DataLoader[Any]], **options: Any) -> None:
        super(DataLoader, subclass).__init_subclass__(**options)
        if "__iter__" in vars(subclass):
            watch(subclass)

    watch(DataLoader)
    DataLoader.__init_subclass__ = classmethod(__init_subclass__)  # type: ignore[assignment, arg-type]


class _WatchedIterator:
    def __init__(self, loader: DataLoader[Any], inner: Iterator[Any], progress: Progress) -> None:
        self._inner = inner
        self._progress = progress
        self._pass = Pass(progress)
        self._growth = Growth()
        self._batch_size = getattr(loader, "batch_size", None)
        self._samples = _length(getattr(loader, "dataset", None))
        self._length = _length(loader)
        self._announced = False
        _open_passes.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __len__(self) -> int:
        return len(self._inner)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> _WatchedIterator:
        return self

    def __next__(self) -> Any:
        self._note_purpose(at_end=False)
        if self._pass.batches != self._length and self._pass.should_end():
            self._cut()
        try:
            batch = next(self._inner)
        except StopIteration:
            self._note_purpose(at_end=True)
            _open_passes.discard(self)
            raise
        self._pass.batches += 1
        return batch

    def _will_be_cut(self) -> bool:
        return self._progress.cuts == "all"

    def _note_purpose(self, at_end: bool) -> None:
        if self not in _open_passes:
            return
        if self._pass.evaluates(at_end):
            self._progress.on_evaluation()
        if self._pass.trains:
            if not self._announced and self._samples and self._batch_size:
                channel.send("training-data", samples=self._samples, batch_size=self._batch_size)
            self._announced = True
        elif not at_end and self._progress.steps_wanted is not None:
            self._growth.add(memory.live_bytes())

    def _cut(self) -> None:
        if self in _open_passes:
            self._progress.note_cut("training" if self._pass.trains else "other")
            self._growth.warn("batch of a pass that was cut short")
        # Dropping the real iterator shuts its workers down, as the end of an epoch would.
        self._inner = iter(())


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
