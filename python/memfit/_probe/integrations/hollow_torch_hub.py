"""`--no-weights` for `torch.hub`, and so for torchvision. The model that loads a file gives its shapes."""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..core import channel
from ..core.patches import wrap
from ..core.users_code import LIBRARY, USER, frames, variables

_WEIGHTS = (".pth", ".pt", ".pyth", ".pth.tar", ".ckpt", ".bin")
_OF_THE_HUB = ("source", "trust_repo", "force_reload", "verbose", "skip_validation")

_left_out: set[str] = set()


class _State(OrderedDict[str, Any]):
    """A checkpoint may keep its weights under any key, such as "model"."""

    def __missing__(self, key: str) -> _State:
        return self

    def pop(self, key: str, default: Any = None) -> Any:
        return super().pop(key, default)

    def __delitem__(self, key: str) -> None:
        if key in self:
            super().__delitem__(key)


def leave_weights_out(torch: ModuleType) -> None:
    wrap(torch.hub, "download_url_to_file", _download)
    wrap(torch.hub, "load", _load_model)
    wrap(torch, "load", _load_file)
    wrap(torch.nn.Module, "load_state_dict", _load_state)


def _download(original: Callable[..., Any], url: str, dst: Any, *args: Any, **kwargs: Any) -> None:
    if url.partition("?")[0].endswith(_WEIGHTS) or os.fspath(dst).endswith(_WEIGHTS):
        _left_out.add(os.path.abspath(os.path.expanduser(dst)))
    else:
        original(url, dst, *args, **kwargs)


def _load_model(original: Callable[..., Any], repo_or_dir: str, model: str, *args: Any, **kwargs: Any) -> Any:
    """torchvision's repository holds the code that is installed."""
    if str(repo_or_dir).partition(":")[0] != "pytorch/vision":
        return original(repo_or_dir, model, *args, **kwargs)
    build = __import__("torchvision").models.get_model_builder(model)
    return build(*args, **{name: value for name, value in kwargs.items() if name not in _OF_THE_HUB})


def _load_file(
    original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(f, (str, os.PathLike)) or os.path.abspath(f) not in _left_out:
        return original(f, map_location, *args, **kwargs)
    channel.caveat("weights-assumed", file=os.path.basename(f))
    torch = sys.modules["torch"]
    held = (
        [value for _, value in variables(frame) if issubclass(type(value), torch.nn.Module)]
        for frame in frames(USER, LIBRARY)
    )
    states: list[dict[str, Any]] = next(
        ([model.state_dict() for model in models] for models in held if models), [{}]
    )
    device = map_location if isinstance(map_location, (str, torch.device)) else "cpu"
    # A checkpoint that is mapped to the card takes room there, beside the model.
    is_copy = torch.device(device).type != "cpu"
    return _State((name, it.to(device, copy=is_copy)) for name, it in max(states, key=len).items())


def _load_state(original: Callable[..., Any], model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """The job may have renamed or reshaped the weights for a file that it never got."""
    if not _left_out:
        return original(model, state_dict, *args, **kwargs)
    own = model.state_dict()
    matching = {
        name: it
        if getattr(state_dict.get(name), "shape", None) != getattr(it, "shape", None)
        else state_dict.get(name, it)
        for name, it in own.items()
    }
    return original(model, matching, *args, **kwargs)
