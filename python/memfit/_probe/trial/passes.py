"""Ends each pass through a data loader early, so that a short trial reaches the evaluation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


class Delegate:
    """Stands in for a loader's iterator."""

    def __init__(self, inner: Iterator[Any]) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __len__(self) -> int:
        return len(self._inner)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        return self


class WatchedPass(Delegate):
    """`callbacks` hear of each batch, that the pass has turned out to train, and that it is cut."""

    def __init__(self, inner: Iterator[Any], batches: int | None, follower: Any, callbacks: Any) -> None:
        super().__init__(inner)
        self._follower, self._number = follower, follower.begin_pass(batches)
        self._on_batch, self._on_training, self._on_cut = callbacks
        self._kind = "other"

    def __next__(self) -> Any:
        self._learn_purpose(is_at_end=False)
        if self._follower.cuts_pass(self._number):
            self._on_cut(self._kind)
            # Dropping the real iterator shuts its workers down, as the end of an epoch would.
            self._inner = iter(())
        try:
            batch = next(self._inner)
        except StopIteration:
            self._learn_purpose(is_at_end=True)
            self._follower.end_pass(self._number)
            raise
        self._follower.count_batch(self._number)
        self._on_batch(batch)
        return batch

    def _learn_purpose(self, is_at_end: bool) -> None:
        if self._follower.learn_purpose(self._number, is_at_end):
            self._kind = "training"
            self._on_training()

    def __del__(self) -> None:
        self._follower.end_pass(self._number)


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
