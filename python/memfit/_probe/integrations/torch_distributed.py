"""Process groups with no peers: every other rank is taken to hold what this one does.

CUDA collectives go through PyTorch's real NCCL backend, so they allocate as on a cluster. Only
its rendezvous, and the Gloo backend, are stood in for.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, urlparse

from ..core import channel, ending, ranks
from ..core.patches import wrap
from . import torch_broadcasts

_NCCL_ID_BYTES = 128
# These poll the store from threads of their own, which must not call into Python.
_MONITORS = ("TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_PROPAGATE_ERROR")

# PyTorch holds only the C++ half of a store that is written in Python.
_stores: list[Any] = []


def stand_in_for_peers(c10d: ModuleType) -> None:
    initialise = c10d.init_process_group

    @functools.wraps(initialise)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(initialise).bind(*args, **kwargs).arguments
        rank, world_size = (_rendezvous_figure(given, name) for name in ("rank", "world_size"))
        if rank < 0 or world_size <= 1 or given.get("backend") == "fake":
            return initialise(*args, **kwargs)
        ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or world_size)
        if rank != ranks.chosen_rank(world_size, ranks_per_node):
            _step_aside()
        os.environ.update(dict.fromkeys(_MONITORS, "0"))
        _replace_gloo(c10d)
        _notice_stages(c10d, world_size)
        # A communicator split from another learns its size from its peers.
        vars(c10d)["_get_split_source"] = lambda *_: None
        _stores.append(_lone_store(c10d, world_size))
        channel.send("rank", rank=rank, device=int(os.environ.get("LOCAL_RANK", rank % ranks_per_node)))
        given.update(init_method=None, store=_stores[-1], rank=rank, world_size=world_size)
        return initialise(**given)

    vars(c10d)["init_process_group"] = init_process_group
    _split_by_new_group(c10d)
    torch_broadcasts.share_with_later_ranks(c10d, lambda: bool(_stores))


def _rendezvous_figure(given: dict[str, Any], name: str) -> int:
    """From the argument, else the address's query, else the environment; -1 if there is none."""
    if given.get(name, -1) not in (-1, None):
        return int(given[name])
    in_address = parse_qs(urlparse(given.get("init_method") or "").query).get(name, [None])[0]
    return int(in_address or os.environ.get(name.upper()) or -1)


def _step_aside() -> None:
    """Ends a worker that the script itself started, once any that it started in turn have ended."""
    code = 0
    with contextlib.suppress(ChildProcessError):
        while True:
            code = code or os.waitstatus_to_exitcode(os.wait()[1])
    ending.exit_at_once(code & 0xFF)


def _lone_store(c10d: ModuleType, world_size: int) -> Any:
    class LoneStore(c10d.Store):  # type: ignore[misc, name-defined]
        """Never waits. What no one has set reads as NCCL's identifier, and counters count every rank."""

        def __init__(self) -> None:
            super().__init__()
            self._values: dict[str, bytes] = {}

        def set(self, key: str, value: str | bytes) -> None:
            self._values[key] = value.encode() if isinstance(value, str) else value

        def get(self, key: str) -> bytes:
            return self._values.get(key, bytes(_NCCL_ID_BYTES))

        def add(self, key: str, amount: int) -> int:
            total = int(self._values.get(key, 0)) + amount * world_size
            self.set(key, str(total))
            return total

        def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
            if self._values.get(key, b"") == expected:
                self.set(key, desired)
            return self._values.get(key, expected)

        def check(self, keys: list[str]) -> bool:
            return all(key in self._values for key in keys)

        def delete_key(self, key: str) -> bool:
            return self._values.pop(key, None) is not None

        def num_keys(self) -> int:
            return len(self._values)

        def wait(self, *_: Any) -> None:
            pass

        def clone(self) -> Any:
            return self

    return LoneStore()


def _replace_gloo(c10d: ModuleType) -> None:
    """Gloo connects to its peers as it is made. PyTorch's fake backend has none."""
    from torch._C._distributed_c10d import FakeProcessGroup, ProcessGroupGloo

    make: Any = getattr(FakeProcessGroup, "_create_internal", FakeProcessGroup)

    class MakesFakes(type):
        def __call__(cls, _store: Any, rank: int, size: int, *_: Any, **__: Any) -> Any:
            return make(rank, size)

        def __instancecheck__(cls, backend: Any) -> bool:
            return isinstance(backend, (FakeProcessGroup, ProcessGroupGloo))

    vars(c10d)["ProcessGroupGloo"] = MakesFakes("ProcessGroupGloo", (), {})
    with contextlib.suppress(AttributeError):
        # Older versions number a Gloo group's collectives through the store.
        FakeProcessGroup._set_sequence_number_for_group = lambda _: None
    c10d.ProcessGroup.monitored_barrier = lambda *_, **__: None


def _notice_stages(c10d: ModuleType, world_size: int) -> None:
    """Only the first and the last rank are run, which covers ranks that all do the same."""

    def exchange(original: Any, *args: Any, **kwargs: Any) -> Any:
        channel.caveat("ranks-differ", count=world_size)
        return original(*args, **kwargs)

    for name in ("send", "recv") if world_size > 2 else ():
        wrap(c10d.ProcessGroup, name, exchange)


def _split_by_new_group(c10d: ModuleType) -> None:
    split = getattr(c10d, "split_group", None)
    if split is None:
        return

    @functools.wraps(split)
    def split_group(*args: Any, **kwargs: Any) -> Any:
        if not _stores:
            return split(*args, **kwargs)
        given = inspect.signature(split).bind(*args, **kwargs).arguments
        parents = c10d.get_process_group_ranks(given.get("parent_pg") or c10d._get_default_group())
        for part in given["split_ranks"]:
            members = [parents[index] for index in part]
            if c10d.get_rank() in members:
                return c10d.new_group(members, group_desc=given.get("group_desc"))
        return None

    vars(c10d)["split_group"] = split_group
