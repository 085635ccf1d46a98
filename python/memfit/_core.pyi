from collections.abc import Iterable, Mapping, Sequence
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
    def next_step(self) -> tuple[str, int]: ...
    def record_run(self, batch: int, peak_bytes: int, history: History | None) -> bool: ...
    def record_failure(self, batch: int) -> None: ...
    def settle_at_or_below(self, batch: int) -> None: ...
    def trials(self) -> list[tuple[int, bool]]: ...
