"""`memfit.explain()`: the answer of `memfit explain --json`, as typed objects."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._answers import Answer, Caveat, Coverage, PeakAt, size
from ._asking import Command, ask


@dataclass(frozen=True)
class Finding:
    kind: str
    device: int | str
    bytes: int
    peak_saving_bytes: int
    holder: str | None
    file: str | None
    line: int | None
    message: str
    fix: str


@dataclass(frozen=True)
class Share:
    """Of the peak, by module or by line. The one with no name is all the rest."""

    bytes: int
    categories: Mapping[str, int]
    module: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Device:
    """`device` is the number of a card, or "cpu"."""

    device: int | str
    peak_requested_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    total_bytes: int
    budget_bytes: int | None
    fits: bool | None
    categories: Mapping[str, int] = field(default_factory=dict)
    by_module: tuple[Share, ...] = ()
    by_line: tuple[Share, ...] = ()


@dataclass(frozen=True)
class OutOfMemory:
    """What an error log says."""

    cause: str
    summary: str
    next_steps: tuple[str, ...]
    requested_bytes: int | None
    total_bytes: int | None


@dataclass(frozen=True, repr=False)
class Explanation(Answer):
    """Its fields are the keys of `memfit explain --json`."""

    devices: tuple[Device, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    peak_at: PeakAt | None = None
    host_peak_bytes: int | None = None
    coverage: Coverage | None = None
    provisional: bool = False
    reasons: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    out_of_memory: OutOfMemory | None = None

    def _first_lines(self) -> list[str]:
        if self.out_of_memory:
            return [self.out_of_memory.summary]
        return [f"Provisional: {'; '.join(self.reasons)}."] if self.reasons else []

    def _table(self) -> list[list[str]]:
        if not self.devices:
            return [[]]
        names = dict.fromkeys(name for it in self.devices for name, count in it.categories.items() if count)
        return [
            [
                "At the peak",
                *(it.device if isinstance(it.device, str) else f"cuda:{it.device}" for it in self.devices),
            ],
            *([name, *(size(it.categories[name]) for it in self.devices)] for name in names),
            ["total", *(size(it.total_bytes) for it in self.devices)],
        ]

    def _last_lines(self) -> list[str]:
        found = [f"{finding.message} {finding.fix}" for finding in self.findings]
        steps = self.out_of_memory.next_steps if self.out_of_memory else ()
        return [*steps, *found, *self.notes, *(caveat.message for caveat in self.caveats)]


def explain(
    command: Command, gpu: str | None = None, *, cwd: str | os.PathLike[str] | None = None, **options: Any
) -> Explanation:
    """Where does the job's memory go, and what would help? It needs no GPU.

    `command` is as for `fit`, or else the path of a memory snapshot, a saved trace or an error log.
    `options` are the flags of `memfit explain`, as in `html="memory.html"`.
    Raises `FitError` if there is no answer.
    """
    return ask(Explanation, "explain", command, {"gpu": gpu, **options}, cwd)
