"""For `--no-weights`: a model's folder that has only its config gets a twin with hollow weights.

The library then loads as it would for real, with its device maps, casts and quantisation.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core import channel, ending
from ..core.patches import wrap_class_method

# Given the class, the folder and the call's options: the tensors of a checkpoint, and the name of its type.
Build = Callable[[Any, str, "dict[str, Any]"], "tuple[dict[str, Any], Any]"]

_WEIGHTS = re.compile(r"(?!training_args).*\.(safetensors|bin|gguf|pt|pth)")
_LFS_POINTER = b"version https://git-lfs"
_TYPES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
}
# A file is mapped whole, and Linux refuses to map one that is larger than the machine's RAM.
_SHARD_ELEMENTS = 1 << 29
# The folder that each twin stands for.
originals: dict[Path, Path] = {}


def lacks_weights(folder: Path) -> bool:
    """A clone made without Git LFS has pointers in their place."""

    def holds_weights(path: Path) -> bool:
        if not (_WEIGHTS.fullmatch(path.name) and os.path.isfile(path)):
            return False
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER)) != _LFS_POINTER

    return os.path.isfile(folder / "config.json") and not any(map(holds_weights, folder.iterdir()))


def saved_tensors(model: Any) -> dict[str, Any]:
    """A tied weight is saved once."""
    first_names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    tensors = model.state_dict()
    return {name: tensors[name] for name in first_names.values()}


def fill_in_from_pretrained(model_class: Any, stem: str, build: Build) -> None:
    """`stem` begins the name of the library's files of weights."""

    def load(original: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        if not isinstance(given, (str, os.PathLike)):
            return original(cls, *args, **kwargs)
        folder = Path(given, kwargs.get("subfolder") or "")
        if not lacks_weights(folder):
            return original(cls, *args, **kwargs)
        twin = _twin(folder, stem, lambda: build(cls, str(folder), kwargs))
        originals[twin] = folder
        for name in ("pretrained_model_name_or_path", "subfolder", "variant", "use_safetensors"):
            kwargs.pop(name, None)
        return original(cls, str(twin), *args[1:], **kwargs)

    wrap_class_method(model_class, "from_pretrained", load)


def tensors_of(folder: Path, build: Callable[[], tuple[dict[str, Any], Any]]) -> tuple[dict[str, Any], str]:
    """Those that its checkpoint would hold, and the name of their type."""
    if json.loads((folder / "config.json").read_bytes()).get("quantization_config"):
        ending.refuse(
            "quantised-config",
            f"{folder} has no weights, and the config of a quantised model does not give their shapes; "
            "give its name on the Hub instead",
        )
    channel.caveat("config-only", folder=folder)
    with sys.modules["torch"].device("meta"):
        tensors, dtype = build()
    return tensors, str(dtype or "float32").removeprefix("torch.")


def write_hollow(path: Path, tensors: dict[str, Any], float_type: str) -> int:
    """Gives the bytes of the tensors."""
    header, size = _header(tensors, float_type)
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(len(header) + size)
    return size


def _twin(folder: Path, stem: str, build: Callable[[], tuple[dict[str, Any], Any]]) -> Path:
    tensors, float_type = tensors_of(folder, build)
    twin = Path(tempfile.mkdtemp(prefix=channel.path(f"filled-{os.getpid()}")), folder.resolve().name)
    twin.mkdir()
    for path in folder.resolve().iterdir():
        if not (_WEIGHTS.fullmatch(path.name) or ".index." in path.name):
            (twin / path.name).symlink_to(path)
    _write_shards(twin, stem, tensors, float_type)
    return twin


def _write_shards(twin: Path, stem: str, tensors: dict[str, Any], float_type: str) -> None:
    shards: dict[str, dict[str, Any]] = {}
    elements = 0
    for name, tensor in tensors.items():
        shards.setdefault(f"{stem}-{elements // _SHARD_ELEMENTS:05}.safetensors", {})[name] = tensor
        elements += tensor.numel()
    total = sum(write_hollow(twin / file_name, shard, float_type) for file_name, shard in shards.items())
    places = {name: file_name for file_name, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (twin / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def _header(tensors: dict[str, Any], float_type: str) -> tuple[bytes, int]:
    """Also gives the bytes of the tensors, which follow it."""
    torch = sys.modules["torch"]
    types = {
        name: getattr(torch, float_type) if tensor.is_floating_point() else tensor.dtype
        for name, tensor in tensors.items()
    }
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # Wide types come first, which keeps every tensor aligned.
    for name in sorted(tensors, key=lambda name: (-types[name].itemsize, name)):
        start, end = end, end + tensors[name].numel() * types[name].itemsize
        dtype = _TYPES[str(types[name]).removeprefix("torch.")]
        entries[name] = {"dtype": dtype, "shape": list(tensors[name].shape), "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, end
