"""Tells installed libraries from the user's own code."""

from __future__ import annotations

import os

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_library_path(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_STANDARD_LIBRARY)
