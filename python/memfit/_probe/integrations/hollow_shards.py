"""For `--no-weights`: a tool that opens a model's shards itself finds hollow ones beside its config.

They lie in scratch space, so nothing is written to the model's folder.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core import channel, ending
from ..core.patches import wrap
from . import hollow_folders

_SHARD = re.compile(r"model(?:-(\d+)-of-(\d+))?\.safetensors")


def serve(safetensors: Any) -> None:
    original = safetensors.safe_open

    # It stays a class, since libraries use it in annotations.
    class Opened:
        def __new__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
            is_lacking = _is_lacking(filename)
            return original(_hollow(Path(filename).resolve()) if is_lacking else filename, *args, **kwargs)

    def status(real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(path, *args, **kwargs)
        except FileNotFoundError:
            if not _is_lacking(path):
                raise
        return real(Path(path).with_name("config.json"))

    safetensors.safe_open = Opened
    wrap(Path, "stat", status)


def _is_lacking(path: Any) -> bool:
    if not (isinstance(path, (str, os.PathLike)) and _SHARD.fullmatch(os.path.basename(str(path)))):
        return False
    folder = Path(path).parent
    return hollow_folders.lacks_weights(folder) and b"model_type" in (folder / "config.json").read_bytes()


@functools.cache
def _hollow(shard: Path) -> Path:
    tensors, float_type = _checkpoint(shard.parent)
    found = _SHARD.fullmatch(shard.name)
    number, count = (int(it or 1) for it in found.groups()) if found else (1, 1)
    total, before, own = sum(it.numel() for it in tensors.values()), 0, {}
    for name, tensor in tensors.items():
        if before * count // total == number - 1:
            own[name] = tensor
        before += tensor.numel()
    hollow = Path(tempfile.mkdtemp(prefix=channel.path(f"filled-{os.getpid()}")), shard.name)
    hollow_folders.write_hollow(hollow, own, float_type)
    return hollow


@functools.cache
def _checkpoint(folder: Path) -> tuple[dict[str, Any], str]:
    try:
        library = importlib.import_module("transformers")
    except ImportError:
        ending.refuse(
            "config-needs-transformers",
            f"{folder} has no weights, and memfit gets their shapes from Transformers; install that",
        )
    from .transformers import build

    named = json.loads((folder / "config.json").read_bytes()).get("architectures")
    config = library.AutoConfig.from_pretrained(folder)
    usual = library.MODEL_FOR_CAUSAL_LM_MAPPING
    usual = usual if type(config) in usual else library.MODEL_MAPPING
    model_class = getattr(library, named[0]) if named else usual[type(config)]
    return hollow_folders.tensors_of(folder, lambda: build(model_class, str(folder), {"config": config}))
