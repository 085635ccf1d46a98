"""Tells the user of a failed import that may work on the real machine, if it bears on the job's memory.

Libraries try such imports for features that the job never uses. So a library's counts only once the job
calls a model with a layer from the file that tried it.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core import channel
from ..core.imports import when_imported
from ..core.stepping_aside import stepping_aside
from ..core.users_code import LIBRARY, USER, origin, place

_MACHINERY = ("importlib", "frozen_importlib")
# What to say for each of the libraries' modules.
_waiting: dict[str, list[Callable[[], None]]] = {}


def note(library: str, module: str | None = None) -> None:
    """For a finder that found nothing. `module` is given if there is no stand-in for it."""
    frame = _importer()
    if frame is None or channel.setting("elsewhere")["has_no_others"]:
        return
    tell = functools.partial(_tell, library, module, place(frame))
    whose = origin(frame.f_code.co_filename)
    if whose == USER:
        tell()
    elif whose == LIBRARY:
        _waiting.setdefault(frame.f_globals.get("__name__", ""), []).append(tell)
        _watch_models()


def _importer() -> FrameType | None:
    """None if the finder's caller only asks whether the module is installed."""
    frame: FrameType | None = sys._getframe(3)
    is_import = False
    while frame is not None and frame.f_globals.get("__name__", "").lstrip("_").startswith(_MACHINERY):
        is_import |= frame.f_code.co_name == "_find_and_load_unlocked"
        frame = frame.f_back
    return frame if is_import else None


def _tell(library: str, module: str | None, where: str) -> None:
    if module is None:
        channel.caveat("import-failed", library=library, place=where)
    else:
        channel.caveat("no-stand-in", library=library, module=module, place=where)


@functools.cache
def _watch_models() -> None:
    when_imported("torch", _subscribe)


def _subscribe(_torch: object) -> None:
    with stepping_aside("torch", "notes failed imports"):
        from .. import events

        seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        class Layers(events.Listener):
            def before_model(self, model: Any, *_: Any) -> None:
                if id(model) not in seen:
                    seen[id(model)] = model
                    kinds = set(map(type, model.modules()))
                    for name in {base.__module__ for kind in kinds for base in kind.__mro__}:
                        for tell in _waiting.get(name, ()):
                            tell()

        events.subscribe(Layers())
