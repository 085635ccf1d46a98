"""Turns a Python call into a run of the `memfit` command, and its JSON into an answer or an error."""

from __future__ import annotations

import difflib
import json
import numbers
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, Union

from .__main__ import PROGRAM
from ._answers import Caveat, typed

Command = Union[str, "os.PathLike[str]", Sequence[Union[str, int, float, "os.PathLike[str]"]]]
_Result = TypeVar("_Result")


class FitError(RuntimeError):
    """There is no answer. `code` and `caveats` are as in the JSON, and `output` is the end of the job's.

    After a timeout, `so_far` is what was known by then, if anything was.
    """

    so_far: Any = None

    def __init__(
        self, message: str, code: str = "", output: str | None = None, caveats: tuple[Caveat, ...] = ()
    ) -> None:
        super().__init__(f"{message}\n\n{output}" if output else message)
        self.code, self.output, self.caveats = code, output, caveats


class ArgumentError(FitError, TypeError):
    """An argument is unknown, or of the wrong type."""


class _Kind(NamedTuple):
    wanted: str
    types: tuple[type, ...]
    may_repeat: bool = False


# Text is always allowed for a value, as on the command line, and the command checks it.
_SWITCH = _Kind("True or False", (bool,))
_COUNT = _Kind("a whole number", (numbers.Integral, str))
_NUMBER = _Kind("a number", (numbers.Real, str))
_SIZE = _Kind('bytes, or a size such as "8GiB"', (numbers.Integral, str))
_NAME = _Kind("a name", (str,))
_PATH = _Kind("a path", (str, os.PathLike))
_NAMES = _Kind("a name or a list of them", (str, int, os.PathLike), may_repeat=True)
_VALUES = _Kind("a dictionary", (Mapping, str), may_repeat=True)

_OF_BOTH = {
    **dict.fromkeys(("no_weights", "allow_network", "unprotected", "verbose"), _SWITCH),
    **dict.fromkeys(("steps", "jobs", "gpu_count", "rank", "samples"), _COUNT),
    **dict.fromkeys(("effort", "timeout"), _NUMBER),
    **dict.fromkeys(("memory", "host_memory", "overhead", "workspace"), _SIZE),
    **{"device": _NAME, "allocator": _NAME, "gpu": _NAMES, "with_": _NAMES, "set": _VALUES},
}
OPTIONS = {
    "fit": {
        **_OF_BOTH,
        **dict.fromkeys(("min", "max", "multiple_of"), _COUNT),
        **{"confirm": _SWITCH, "advise": _SWITCH, "fraction": _NUMBER, "search": _NAME, "vary": _VALUES},
    },
    "explain": {**_OF_BOTH, **dict.fromkeys(("save", "html", "against"), _PATH), "force": _SWITCH},
}


def _flags(question: str, name: str, value: Any) -> list[str]:
    kind = OPTIONS[question].get(name)
    if kind is None:
        close = " or ".join(map(repr, difflib.get_close_matches(name, OPTIONS[question], 2)))
        step = f"did you mean {close}?" if close else f"it takes {', '.join(sorted(OPTIONS[question]))}"
        raise ArgumentError(f"memfit.{question}() has no argument {name!r}; {step}", "usage")
    if value is None or value is False:
        return []
    items = value if kind.may_repeat and isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(it, kind.types) and (it is not True or kind is _SWITCH) for it in items):
        raise ArgumentError(f"memfit.{question}() wants {kind.wanted} for {name}, not {value!r}", "usage")
    flag = "--" + name.rstrip("_").replace("_", "-")
    if kind is _SWITCH:
        return [flag]
    if isinstance(value, Mapping):
        listed = {key: it if isinstance(it, (list, tuple, range)) else [it] for key, it in value.items()}
        return [f"{flag}={key}={','.join(map(str, values))}" for key, values in listed.items()]
    # A bare number would be refused as a size, for want of its unit.
    return [f"{flag}={it}{'B' if kind is _SIZE and not isinstance(it, str) else ''}" for it in items]


def _words(question: str, command: Any) -> list[str]:
    words = [command] if isinstance(command, os.PathLike) else command
    try:
        words = shlex.split(command) if isinstance(command, str) else words
    except ValueError as error:
        raise FitError(f"the command cannot be split into words: {error}", "usage") from None
    is_listed = isinstance(words, Sequence) and not isinstance(words, bytes)
    if not (is_listed and all(isinstance(it, (str, numbers.Real, os.PathLike)) for it in words)):
        wanted = 'a command, such as "python train.py", or a list of its words'
        raise ArgumentError(f"memfit.{question}() wants {wanted}, not {command!r:.80}", "usage")
    return ["--", *map(str, words)]


def _is_recording(command: Any, cwd: str | os.PathLike[str] | None) -> bool:
    """Whether it names a file that is neither a script nor a program."""
    path = os.path.join(cwd or "", command) if isinstance(command, (str, os.PathLike)) else ""
    if not os.path.isfile(path) or path.endswith((".py", ".ipynb")):
        return False
    with open(path, "rb") as file:
        return not file.read(4).startswith((b"#!", b"\x7fELF"))


def ask(
    result: type[_Result],
    question: str,
    command: Command,
    options: Mapping[str, Any],
    cwd: str | os.PathLike[str] | None,
) -> _Result:
    flags = [flag for name, value in options.items() for flag in _flags(question, name, value)]
    is_file = question == "explain" and _is_recording(command, cwd)
    # A path that starts with a dash is no flag.
    subject = [os.path.join(os.curdir, str(command))] if is_file else _words(question, command)
    if cwd is not None and not os.path.isdir(cwd):
        raise FitError(f"cwd is {os.fspath(cwd)!r}, which is not a folder", "usage")
    ended = subprocess.run(
        [PROGRAM, question, "--json", *flags, *subject], cwd=cwd, capture_output=True, check=False
    )
    try:
        answer = json.loads(ended.stdout)
    except ValueError:
        raise FitError(f"memfit gave no answer: {ended.stderr.decode(errors='replace').strip()}") from None
    if "error" in answer:
        error = answer["error"]
        failure = FitError(
            error["message"], error["code"], error.get("output"), typed(Caveat, answer["caveats"])
        )
        failure.so_far = typed(result, answer) if "verdict" in answer or "devices" in answer else None
        raise failure
    answered: _Result = typed(result, answer)
    return answered
