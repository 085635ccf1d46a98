"""Finds, as a script ends, the variable that holds each live block.

It follows references outwards from the user's globals, then from threads and libraries, and stops
as soon as what is left is too small to be a leak. It calls none of the job's code.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import warnings
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..libraries import is_library_path

_LEAST_LEAK_BYTES = 64 * 1024
_MOST_OBJECTS = 4_000_000
_LEAVES = frozenset((int, float, str, bytes, bool, type(None), ModuleType))

Owners = dict[int, dict[str, Any]]


def find(sizes: dict[int, int], on_host: set[int]) -> dict[str, Any]:
    """The owners of blocks by address, the blocks that are lost, and whether the search came to its end."""
    search = _Search(sizes)
    lost: set[int] = set()
    searched_all = True
    no_overrides: Any = torch._C.DisableTorchFunction
    with warnings.catch_warnings(), no_overrides():
        warnings.simplefilter("ignore")
        for holder, value in _roots():
            if search.unexplained_bytes < min(_LEAST_LEAK_BYTES, search.total_bytes // 100 + 1):
                break
            searched_all = search.follow(holder, value)
            if not searched_all:
                break
        else:
            lost = _lost(sizes.keys() - search.holders.keys(), on_host, search.saw_graph)
    return {"owners": search.owners(), "lost": list(lost), "searched_all": searched_all}


def _lost(unexplained: set[int], on_host: set[int], saw_graph: bool) -> set[int]:
    """Leaves out what PyTorch may hold from C++, where no search can follow.

    Such blocks may outlive the interpreter too, since PyTorch drops no Python object once that shuts down.
    """
    objects = gc.get_objects()
    tensors = [at for at in objects if issubclass(type(at), torch.Tensor) and _address(at) in unexplained]
    for tensor in tensors:
        # In older releases, a Python object that only C++ keeps is not counted as a user until this call.
        getattr(tensor, "_fix_weakref", lambda: None)()
    shared = {_address(tensor) for tensor in tensors if tensor._use_count() > 1}
    if saw_graph:
        # A graph may hold any block, and any Python object with tensors in it.
        contained = set(map(id, gc.get_referents(*objects))) if tensors else set()
        return {_address(tensor) for tensor in tensors if id(tensor) not in contained} - shared
    # On a card, PyTorch keeps its libraries' workspaces for good, and no tensor owns those.
    return (set(map(_address, tensors)) | (unexplained & on_host)) - shared


def _roots() -> Iterator[tuple[str, Any]]:
    modules = _modules()
    for name, variables in sorted(modules, key=lambda item: item[0] != "__main__"):
        file = variables.get("__file__")
        if name == "__main__" or (
            isinstance(file, str) and "_probe" not in name and not is_library_path(file)
        ):
            prefix = "" if name == "__main__" else f"{name}."
            # Models first, so that a parameter is named after its model and not its optimizer.
            for key, value in sorted(variables.items(), key=lambda item: _rank(item[1])):
                yield f"{prefix}{key}", value
    for top in sys._current_frames().values():
        frame: Any = top
        while frame is not None and frame.f_globals is not globals():
            yield f"a thread in {frame.f_code.co_name}", list(frame.f_locals.values())
            frame = frame.f_back
    for name, variables in modules:
        yield name, list(variables.values())


def _modules() -> list[tuple[str, dict[str, Any]]]:
    """Each one's name and globals. `vars` would make a lazy module load."""
    modules = [item for item in list(sys.modules.items()) if issubclass(type(item[1]), ModuleType)]
    return [(name, ModuleType.__getattribute__(module, "__dict__")) for name, module in modules]


def _rank(value: Any) -> int:
    """Containers go before tensors, since a loop's variable also names the last item of a growing list."""
    kinds: Any = (torch.nn.Module, (list, dict), torch.optim.Optimizer, torch.Tensor, (type, FunctionType))
    return next((rank for rank, kind in enumerate(kinds) if issubclass(type(value), kind)), 2)


class _Search:
    def __init__(self, sizes: dict[int, int]) -> None:
        self._sizes = sizes
        self.total_bytes = self.unexplained_bytes = sum(sizes.values())
        self.holders: dict[int, str] = {}
        self.saw_graph = False
        self._roles: dict[int, str] = {}
        # A module's globals are roots of their own. Objects are kept, so that their ids stay theirs.
        self._seen: dict[int, Any] = {id(variables): variables for _, variables in _modules()}
        self._array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", ())

    def owners(self) -> Owners:
        return {
            address: {"role": self._roles.get(address), "holder": holder}
            for address, holder in self.holders.items()
        }

    def follow(self, holder: str, root: Any) -> bool:
        """False if there are too many objects."""
        holder = holder.encode(errors="replace").decode()
        seen, wave = self._seen, [root]
        while wave:
            fresh = {
                id(value): value for value in wave if type(value) not in _LEAVES and id(value) not in seen
            }
            seen.update(fresh)
            if len(seen) > _MOST_OBJECTS:
                return False
            wave = gc.get_referents(*fresh.values())
            kinds: Any = (
                torch.Tensor,
                torch.UntypedStorage,
                torch.nn.Module,
                torch.optim.Optimizer,
                self._array_type,
            )
            for value in fresh.values():
                if issubclass(type(value), kinds):
                    # Half-built objects, and tensors without a storage, have nothing to say.
                    with contextlib.suppress(Exception):
                        self._inspect(value, holder, wave)
        return True

    def _inspect(self, value: Any, holder: str, wave: list[Any]) -> None:
        if isinstance(value, torch.nn.Module):
            self._give_role("buffers", value._buffers.values())
        elif isinstance(value, torch.optim.Optimizer):
            self._give_role("optimizer state", (t for state in value.state.values() for t in state.values()))
        elif isinstance(value, (torch.Tensor, torch.UntypedStorage)):
            self._note(value, holder)
            if isinstance(value, torch.nn.Parameter):
                self._give_role("parameters", [value])
                self._give_role("gradients", [value.grad])
            if isinstance(value, torch.Tensor) and value.is_leaf:
                wave.append(value.grad)
            elif isinstance(value, torch.Tensor):
                self.saw_graph = True
        else:
            wave.append(value.base)

    def _give_role(self, role: str, values: Any) -> None:
        self._roles.update((_address(value), role) for value in values if isinstance(value, torch.Tensor))

    def _note(self, value: Any, holder: str) -> None:
        address = _address(value)
        if address in self._sizes and address not in self.holders:
            self.holders[address] = holder
            self.unexplained_bytes -= self._sizes[address]


def _address(value: Any) -> int:
    try:
        return int((value.untyped_storage() if isinstance(value, torch.Tensor) else value).data_ptr())
    except (RuntimeError, NotImplementedError, TypeError):
        return 0
