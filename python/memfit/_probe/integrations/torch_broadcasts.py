"""Hands the objects that rank 0 broadcast in its run, such as a run's name, to another rank's run."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..core import channel


def share_with_later_ranks(c10d: ModuleType, has_no_peers: Callable[[], bool]) -> None:
    broadcast = c10d.broadcast_object_list
    calls = itertools.count()

    @functools.wraps(broadcast)
    def broadcast_object_list(*args: Any, **kwargs: Any) -> Any:
        if not has_no_peers():
            return broadcast(*args, **kwargs)
        given = inspect.signature(broadcast).bind(*args, **kwargs).arguments
        objects, group = given["object_list"], given.get("group")
        path = os.path.join(channel.setting("notes_folder"), f"broadcast-{next(calls)}.pickle")
        if given.get("group_src") is not None:
            is_source = given["group_src"] == c10d.get_rank(group)
        else:
            is_source = (given.get("src") or 0) == c10d.get_rank()
        if is_source:
            result = broadcast(*args, **kwargs)
            with open(path, "wb") as file:
                pickle.dump(list(objects), file)
            return result
        # With no earlier run, the rank keeps what it has.
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            objects[:] = pickle.load(file)
        return None

    vars(c10d)["broadcast_object_list"] = broadcast_object_list
