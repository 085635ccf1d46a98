"""Notes the downloads that have ended, which the launcher then keeps even if the job is cut off later."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core import channel
from ..core.patches import wrap


def note_torch_hub(hub: ModuleType) -> None:
    def download(original: Callable[..., Any], url: str, dst: Any, *args: Any, **kwargs: Any) -> None:
        original(url, dst, *args, **kwargs)
        _note(os.path.expanduser(dst))

    def get_repository(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        folder = original(*args, **kwargs)
        _note(*Path(folder).rglob("*"))
        return folder

    wrap(hub, "download_url_to_file", download)
    wrap(hub, "_get_cache_or_reload", get_repository)


def note_urllib(request: ModuleType) -> None:
    def retrieve(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _note(result[0])
        return result

    wrap(request, "urlretrieve", retrieve)


def _note(*paths: str | Path) -> None:
    files = [os.fsdecode(os.path.realpath(path)) for path in paths if os.path.isfile(path)]
    # The folders of a command's runs lie side by side.
    with open(channel.path(os.path.join(os.pardir, "downloaded.jsonl")), "a", encoding="utf-8") as notes:
        notes.write("".join(json.dumps([file, os.path.getsize(file)]) + "\n" for file in files))
