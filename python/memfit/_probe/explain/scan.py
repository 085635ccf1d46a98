"""Walks the job's objects, breadth first, to find the shortest name of each tensor."""

from __future__ import annotations

import collections
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ..values import memory
from . import garbage, roles
from .journal import BUFFER, PARAMETER
from .references import Reference, attributes, is_leaf, is_users_module, references, variables
from .sites import LIBRARY, USER, origin

_C: Any = torch._C
_MOST_OBJECTS = 400_000
_MOST_GRAPH_NODES = 100_000
_LEAST_GARBAGE_BYTES = 1 << 16
_NO_SEQUENCE = (1 << 64) - 1

# Of a host tensor beside a GPU job: its size when it was copied to the GPU, and the stack that did so.
Uploads = dict[int, tuple[int, int]]


class _Node:
    """One reference to an object."""

    __slots__ = ("family", "in_data", "number", "parent", "text", "trait", "value")

    def __init__(self, parent: _Node | None, text: str, value: Any) -> None:
        self.parent, self.text, self.value = parent, text, value
        self.number: int | None = None
        self.trait = ""
        # The module or optimizer whose own state this is.
        self.family: int = parent.family if parent else 0
        self.in_data: bool = parent.in_data if parent else False


class Scan:
    def __init__(self, on_cuda: bool, uploads: Uploads, recorder: object, arguments: Any) -> None:
        self._on_cuda, self._uploads = on_cuda, uploads
        self._seen = {id(recorder)}
        # The call under way has no variable for its arguments, which are no garbage for that.
        self._arguments = set(map(id, roles.tensors_within(arguments)))
        # Keeps the ids in `_seen` from being used again.
        self._visited: list[Any] = []
        self._tensors: list[_Node] = []
        self._parents: dict[int, int] = {}
        self._oldest: dict[int, int] = {}
        self._nodes: list[tuple[int | None, str, str]] = []
        self.claims: list[int] = []
        self.is_whole = True
        self.harmless_bytes = 0

    def run(self, live_bytes: int, harmless_bytes: int) -> dict[str, Any]:
        """`harmless_bytes` is the most memory without a name that an earlier scan found no cycle behind."""
        with _C.DisableTorchFunction():
            self._walk(_Node(None, text, value) for text, value in _roots())
            holdings = self._take_holdings()
            named = {held["address"]: held["bytes"] for held in holdings if "uploaded_at" not in held}
            nameless = live_bytes - sum(named.values())
            self.harmless_bytes = harmless_bytes
            # The search goes through every object of the process, so it needs a reason.
            if nameless >= harmless_bytes + _LEAST_GARBAGE_BYTES or nameless < 0:
                self._walk(self._cycles())
                if not self._tensors:
                    self.harmless_bytes = max(nameless, harmless_bytes)
                holdings += self._take_holdings()
        return {"nodes": self._nodes, "holdings": holdings}

    def _take_holdings(self) -> list[dict[str, Any]]:
        nodes, self._tensors = self._tensors, []
        return [holding for node in nodes for holding in self._holdings(node)]

    def _walk(self, roots: Iterable[_Node]) -> None:
        queue = collections.deque(node for node in roots if not is_leaf(node.value))
        while queue:
            node = queue.popleft()
            if issubclass(type(node.value), Tensor):
                self._tensors.append(node)
            if id(node.value) in self._seen:
                continue
            if len(self._seen) > _MOST_OBJECTS:
                self.is_whole = False
                continue
            self._seen.add(id(node.value))
            self._visited.append(node.value)
            try:
                queue.extend(self._children(node))
            except Exception:  # Another thread changed it, or it is half built.
                continue

    def _children(self, node: _Node) -> list[_Node]:
        value, kind = node.value, type(node.value)
        weights: set[int] = set()
        if issubclass(kind, Module):
            node.family = 0
            weights = self._note_module(value)
        elif issubclass(kind, Optimizer):
            node.family = id(value)
            self.claims += roles.state(value)
        elif issubclass(kind, (Dataset, DataLoader)):
            node.in_data = True
        elif issubclass(kind, (BaseException, types.TracebackType)):
            node.trait = "exception"
        elif kind is collections.deque and value.maxlen is not None:
            node.trait = "bounded"
        elif node.text.endswith("_hooks"):
            node.trait = "hook"
        children = [_Node(node, text, item) for text, item in references(value) if not is_leaf(item)]
        for child in children if weights else ():
            if id(child.value) in weights:
                child.family = id(value)
        return children

    def _note_module(self, module: Module) -> set[int]:
        fields = attributes(module)
        parameters, buffers = (list(fields[name].values()) for name in ("_parameters", "_buffers"))
        self.claims += roles.tagged(PARAMETER, parameters) + roles.tagged(BUFFER, buffers)
        for _, child in fields["_modules"].items():
            self._parents.setdefault(id(child), id(module))
        return set(map(id, parameters + buffers))

    def _cycles(self) -> Iterator[_Node]:
        """Objects that only keep each other alive, grouped by what they are."""
        strays = [
            value
            for value in garbage.instances(Tensor)
            if id(value) not in self._seen
            and id(value) not in self._arguments
            and value.is_cuda == self._on_cuda
            and roles.addresses([value])
        ]
        if sum(value.nbytes for value in strays if value.layout is torch.strided) < _LEAST_GARBAGE_BYTES:
            return
        groups: dict[str, _Node] = {}
        for value in garbage.cycles_holding(strays, self._seen):
            name = garbage.describe(value)
            group = groups.setdefault(name, _Node(None, name, None))
            group.trait = "cycle"
            yield _Node(group, "", value)

    def _holdings(self, node: _Node) -> Iterator[dict[str, Any]]:
        tensor = node.value
        try:
            parts = [(part, memory.address(part)) for part in roles.dense_parts(tensor)]
            graph = self._graph(tensor)
        except (RuntimeError, ValueError):  # It has no bytes of its own, or is a view that went stale.
            return
        for part, address in parts:
            holding = {"address": address, "start": part.data_ptr(), "bytes": part.nbytes}
            if part.is_cuda != self._on_cuda:
                # Reads of host RAM are followed only from a tensor's first copy to the GPU.
                size, holding["uploaded_at"] = self._uploads.get(address, (0, 0))
                if part.is_cuda or node.in_data or size != part.nbytes:
                    continue
            elif graph is None and tensor.requires_grad:
                self.claims += [PARAMETER | address] if node.family else []
                self.claims += roles.gradients([tensor])
            yield {**holding, "node": self._number(node), "family": self._family(node), "graph": graph}

    def _family(self, node: _Node) -> int:
        family, passed = node.family, set()
        while family in self._parents and family not in passed:
            passed.add(family)
            family = self._parents[family]
        return family

    def _graph(self, tensor: Tensor) -> tuple[int, int] | None:
        """The sequence numbers of the oldest and newest autograd nodes that a tensor keeps alive."""
        root: Any = tensor.grad_fn
        if root is None:
            return None
        newest = oldest = root._sequence_nr()
        stack = [root]
        passed: set[int] = set()
        while stack:
            function = stack.pop()
            sequence = function._sequence_nr()
            if sequence == _NO_SEQUENCE or sequence in passed:
                continue
            oldest = min(oldest, self._oldest.get(sequence, sequence))
            if sequence not in self._oldest and len(self._oldest) + len(passed) < _MOST_GRAPH_NODES:
                passed.add(sequence)
                stack += [following for following, _ in function.next_functions if following is not None]
        self._oldest.update(dict.fromkeys(passed, oldest))
        return oldest, newest

    def _number(self, node: _Node) -> int:
        """Only the references that lead to a tensor are written, each after its parent."""
        path: list[_Node] = []
        step: _Node | None = node
        while step is not None and step.number is None:
            path.append(step)
            step = step.parent
        for step in reversed(path):
            step.number = len(self._nodes)
            self._nodes.append((step.parent.number if step.parent else None, step.text, step.trait))
        assert node.number is not None
        return node.number


def _roots() -> Iterator[Reference]:
    """The user's own names come first, so that they win among names of equal length."""
    frames = list(_frames())
    spaces = {id(frame.f_globals): ("", frame.f_globals) for frame in frames if _origin(frame) == USER}
    for name, module in list(sys.modules.items()):
        if is_users_module(name, module):
            # multiprocessing gives the script a second name.
            prefix = "" if module is sys.modules.get("__main__") else f"{name}."
            spaces[id(attributes(module))] = (prefix, attributes(module))
    for prefix, space in spaces.values():
        yield from (
            (prefix + str(name), value) for name, value in list(space.items()) if name != "__builtins__"
        )
    for whose in (USER, LIBRARY):
        for frame in frames:
            if _origin(frame) == whose and frame.f_code.co_name != "<module>":
                yield from variables(frame)


def _origin(frame: types.FrameType) -> int:
    return origin(frame.f_code.co_filename)


def _frames() -> Iterator[types.FrameType]:
    """Those of every thread, outermost first, and those that a crash has left."""
    # A frame that refers to itself would outlive this call, and with it the job's frames and their locals.
    for innermost in {**sys._current_frames(), threading.get_ident(): sys._getframe(1)}.values():
        chain = []
        frame: types.FrameType | None = innermost
        while frame is not None:
            if _origin(frame) in (USER, LIBRARY):
                chain.append(frame)
            frame = frame.f_back
        yield from reversed(chain)
    traceback = getattr(sys, "last_traceback", None)
    while traceback is not None:
        yield traceback.tb_frame
        traceback = traceback.tb_next
