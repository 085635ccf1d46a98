"""The probe's line to the launcher: a folder with the run's settings and a file of records."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

FOLDER_VARIABLE = "MEMFIT_PROBE"
RECORDS_FILE = "records.jsonl"

# Kept here as well as in the environment, which the job is free to clear.
_folder = os.environ.get(FOLDER_VARIABLE)
_settings: dict[str, Any] = {}
# What is said once, by its key. A warm parent's imports are also those of its trials, which repeat it.
_sent: dict[tuple[str, object], Callable[[], None]] = {}
_connect_callbacks: list[Callable[[], None]] = []


def connect(folder: str) -> None:
    """Makes `folder` this process's run, and that of the processes which it starts."""
    global _folder
    os.environ[FOLDER_VARIABLE] = _folder = folder
    with open(path("settings.json"), encoding="utf-8") as file:
        _settings.clear()
        _settings.update(json.load(file))
    for callback in (*_sent.values(), *_connect_callbacks):
        callback()


def on_connect(callback: Callable[[], None]) -> None:
    """Calls `callback` when this process, forked from a warm parent, becomes a trial."""
    _connect_callbacks.append(callback)


def setting(name: str) -> Any:
    return _settings.get(name)


def path(name: str) -> str:
    assert _folder is not None
    return os.path.join(_folder, name)


def send(kind: str, **fields: Any) -> None:
    if _folder is None:
        return
    line = json.dumps({"kind": kind, **fields}) + "\n"
    # One appending write keeps the lines of several processes whole.
    descriptor = os.open(path(RECORDS_FILE), os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def send_once(kind: str, **fields: Any) -> None:
    _send_first((kind, repr(fields)), lambda: send(kind, **fields))


def caveat(code: str, **details: object) -> None:
    """Tells the user what this answer could not see, once. The words are in the crate memfit-protocol."""
    words = {name: str(value) for name, value in details.items()}
    _send_first((code, details.get("library")), lambda: send("caveat", code=code, details=words))


def _send_first(key: tuple[str, object], sending: Callable[[], None]) -> None:
    if key not in _sent:
        _sent[key] = sending
        sending()
