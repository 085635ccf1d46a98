"""Compiles each library module once, where Python would do so in every trial.

An environment made by uv has no bytecode until it is first used, and what a trial writes is thrown
away. So compiled code goes to a folder of the launcher's, which keeps it for later commands and links
what it has kept as `kept`. A file is named by its source's contents, so it cannot go stale, and every
environment that has the library shares it. It starts with a hash of the rest, since damaged code
can load and then crash the interpreter.
"""

from __future__ import annotations

import _imp
import contextlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import source_hash
from types import CodeType
from typing import Any

from .users_code import is_installed

_SEAL_BYTES = 8


def share_between_trials(folder: str) -> None:
    compile_source, write = SourceFileLoader.source_to_code, SourceFileLoader.set_data

    def source_to_code(self: SourceFileLoader, data: Any, path: Any, *rest: Any, **options: Any) -> Any:
        # Import hooks hand over rewritten syntax trees, and py_compile its own level of optimisation.
        if options or not (isinstance(data, bytes) and isinstance(path, str) and is_installed(path)):
            return compile_source(self, data, path, *rest, **options)
        # The hash also covers Python's version of bytecode.
        name = f"{source_hash(data).hex()}-{len(data)}-{sys.flags.optimize}.code"
        code = _load(os.path.join(folder, "kept", name)) or _load(os.path.join(folder, name))
        if code is None:
            code = compile_source(self, data, path, *rest)
            saved = marshal.dumps(code)
            write(self, os.path.join(folder, name), _seal(name, saved) + saved)
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
        return code

    def set_data(self: SourceFileLoader, path: str, data: bytes, **options: Any) -> None:
        if not (is_installed(path) and path.endswith(".pyc")):
            write(self, path, data, **options)

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
    SourceFileLoader.set_data = set_data  # type: ignore[method-assign, assignment]


def _seal(name: str, saved: bytes) -> bytes:
    return source_hash(name.encode() + saved)


def _load(path: str) -> CodeType | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        seal, saved = file.read(_SEAL_BYTES), file.read()
        if seal == _seal(os.path.basename(path), saved):
            code: CodeType = marshal.loads(saved)
            return code
    return None
