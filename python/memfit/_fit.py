"""`memfit.fit()`: the answers of `memfit fit --json`, as typed objects."""

from __future__ import annotations

import dataclasses
import html
import json
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

from .__main__ import PROGRAM

_Word = Union[str, int, float, "os.PathLike[str]"]


class FitError(RuntimeError):
    """There is no answer. `code` and `caveats` are as in the JSON, and `output` is the end of the job's.

    After a timeout, `so_far` is what was known by then, if anything was.
    """

    so_far: FitResult | None = None

    def __init__(
        self, message: str, code: str = "", output: str | None = None, caveats: tuple[Caveat, ...] = ()
    ) -> None:
        super().__init__(f"{message}\n\n{output}" if output else message)
        self.code, self.output, self.caveats = code, output, caveats


@dataclass(frozen=True)
class Caveat:
    code: str
    message: str
    severity: str


@dataclass(frozen=True)
class Coverage:
    whole_run: bool
    completed: bool
    optimizer_steps: int
    skipped_steps: int
    saw_evaluation: bool
    total_steps: int | None
    samples_seen: int | None
    samples_total: int | None


@dataclass(frozen=True)
class PeakAt:
    step: int
    phase: str
    file: str | None
    line: int | None
    why: str


@dataclass(frozen=True)
class Trial:
    batch_size: int | None
    fits: bool
    short: bool
    seconds: float
    failed_in: str | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Outcome:
    fits: bool = False
    batch_size: int | None = None
    peak_requested_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    host_peak_bytes: int | None = None
    shortfall_bytes: int | None = None
    verdict: str | None = None
    provisional: bool = False
    reasons: tuple[str, ...] = ()
    coverage: Coverage | None = None
    caveats: tuple[Caveat, ...] = ()


@dataclass(frozen=True)
class Advice(Outcome):
    kind: str = ""
    title: str = ""
    code: str = ""
    place: str = ""
    file: str | None = None
    line: int | None = None
    cost: str = ""
    changes_numerics: bool = False
    costs_compute: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Plan(Outcome):
    changes: tuple[Advice, ...] = ()


@dataclass(frozen=True, repr=False)
class FitResult(Outcome):
    """Its fields are the keys of `memfit fit --json`, with `cards` or `variants` for a table."""

    gpu: str | None = None
    searched: str | None = None
    limited_by: str | None = None
    budget_bytes: int | None = None
    world_size: int | None = None
    peak_at: PeakAt | None = None
    trials: tuple[Trial, ...] = ()
    advice: tuple[Advice, ...] = ()
    plan: Plan | None = None
    cards: tuple[FitResult, ...] = ()
    variants: tuple[FitResult, ...] = ()
    values: Mapping[str, str] = field(default_factory=dict)
    _json: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """All that `memfit fit --json` prints."""
        return dict(json.loads(json.dumps(self._json)))

    def _table(self) -> list[list[str]]:
        rows = self.cards or self.variants or (self,)
        searched = next((row.searched for row in rows if row.searched), None)
        heading = [
            "Card",
            *rows[0].values,
            f"Largest {searched}" if searched else "Result",
            "Peak allocated",
            "Budget",
            "",
        ]
        cells = [
            [
                row.gpu or "",
                *row.values.values(),
                _result(row),
                _size(row.peak_allocated_bytes),
                _size(row.budget_bytes),
                "provisional" * row.provisional,
            ]
            for row in rows
        ]
        if self.plan is not None:
            label = "with " + " + ".join(change.title for change in self.plan.changes)
            cells.append([label, _result(self.plan), _size(self.plan.peak_allocated_bytes), "", ""])
        return [heading, *cells]

    def _first_line(self) -> list[str]:
        opening = "Provisional" if self.provisional else "Cannot run"
        return [f"{opening}: {'; '.join(self.reasons)}."] if self.reasons else []

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines = [*self._first_line(), *lines, *(f"- {caveat.message}" for caveat in self.caveats)]
        return "\n".join("".join(it if it.isprintable() else "\ufffd" for it in line) for line in lines)

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        heading, *rows = self._table()
        table = "".join(
            f"<tr>{row}</tr>" for row in (tagged("th", heading), *(tagged("td", it) for it in rows))
        )
        caveats = tagged("li", [caveat.message for caveat in self.caveats])
        return f"{tagged('p', self._first_line())}<table>{table}</table><ul>{caveats}</ul>"


_NESTED: dict[str, type] = {
    **{"caveats": Caveat, "coverage": Coverage, "peak_at": PeakAt, "trials": Trial},
    **{"advice": Advice, "changes": Advice, "plan": Plan, "cards": FitResult, "variants": FitResult},
}


def _typed(kind: Any, saved: Any) -> Any:
    if isinstance(saved, list):
        return tuple(_typed(kind, item) for item in saved)
    if kind is None or saved is None:
        return saved
    given = {**saved, "_json": saved}
    return kind(
        **{
            it.name: _typed(_NESTED.get(it.name), given[it.name])
            for it in dataclasses.fields(kind)
            if it.name in given
        }
    )


def _size(size: int | None) -> str:
    return "" if size is None else f"{size / 2**30:.2f} GiB"


def _result(outcome: Outcome) -> str:
    if outcome.verdict == "cannot-run":
        return "cannot run"
    size = "fits" if outcome.batch_size is None else str(outcome.batch_size)
    return size if outcome.fits else f"{_size(outcome.shortfall_bytes)} short"


def _flags(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        listed = {key: it if isinstance(it, (list, tuple, range)) else [it] for key, it in value.items()}
        return [f"{flag}={key}={','.join(map(str, values))}" for key, values in listed.items()]
    # A bare number would be refused as a size, for want of its unit.
    unit = (
        "B" if name in ("memory", "overhead", "workspace", "host_memory") and isinstance(value, int) else ""
    )
    return [f"{flag}={it}{unit}" for it in (value if isinstance(value, (list, tuple)) else [value])]


def fit(
    command: str | os.PathLike[str] | Sequence[_Word],
    gpu: str | Sequence[str] | None = None,
    *,
    cwd: str | os.PathLike[str] | None = None,
    **options: Any,
) -> FitResult:
    """Does the job fit the card, and at what size in the place of `{batch}`? It needs no GPU.

    `options` are the flags of `memfit fit`, as in `advise=True`, `memory="8GiB"`,
    `vary={"length": [512, 1024]}` or `set={"config.yaml:batch": "{batch}"}`.
    A command that is one string is split as a shell would, and no shell runs.
    Raises `FitError` if there is no answer. A job that does not fit is an answer.
    """
    if isinstance(command, os.PathLike):
        command = [command]
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    flags = [flag for name, value in {"gpu": gpu, **options}.items() for flag in _flags(name, value)]
    ended = subprocess.run(
        [PROGRAM, "fit", "--json", *flags, "--", *words], cwd=cwd, capture_output=True, check=False
    )
    try:
        answer = json.loads(ended.stdout)
    except ValueError:
        raise FitError(f"memfit gave no answer: {ended.stderr.decode(errors='replace').strip()}") from None
    if "error" in answer:
        error = answer["error"]
        failure = FitError(
            error["message"], error["code"], error.get("output"), _typed(Caveat, answer["caveats"])
        )
        failure.so_far = _typed(FitResult, answer) if "verdict" in answer else None
        raise failure
    result: FitResult = _typed(FitResult, answer)
    return result
