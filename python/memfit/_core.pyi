from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

VERSION: str

def parse_size(text: str) -> int: ...
def format_size(bytes: int) -> str: ...
def token_batches(
    lengths: Sequence[int],
    max_tokens: int,
    max_batch: int | None,
    multiple_of: int,
    ranks: int,
    rank: int,
    seed: int | None,
) -> list[list[int]]: ...

class History:
    def __init__(
        self,
        before: Iterable[Mapping[str, Any]],
        events: Iterable[Mapping[str, Any]],
        expandable: bool,
        oldest_segment_first: bool,
        was_full: bool,
    ) -> None: ...
    def needed_bytes(self) -> int: ...

class Search:
    def __init__(
        self,
        min: int,
        max: int | None,
        multiple_of: int,
        effective: int | None,
        budget_bytes: int,
        cached: Iterable[Mapping[str, Any]],
    ) -> None: ...
    trials: list[tuple[int, bool]]
    def largest(self, run: Callable[[int], tuple[int | None, History | None]]) -> tuple[str, int]: ...
    def settle_at_or_below(self, size: int) -> None: ...

class Recording:
    def __init__(self, folder: str, card: tuple[str, int, int] | None) -> None: ...
    def text(self) -> str: ...
    def json(self) -> str: ...
    def html(self) -> str: ...
    def save_trace(self, path: str) -> None: ...
