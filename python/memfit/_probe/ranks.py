"""Refuses jobs of several ranks, which would all land on one null card and give a wrong answer."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from . import ending
from .imports import when_imported


def install() -> None:
    when_imported("torch.distributed.launcher.api", _check_launches)
    when_imported("torch.distributed.distributed_c10d", _check_process_groups)
    for variable in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"):
        _check(os.environ.get(variable))


def _check(ranks: int | str | None) -> None:
    if str(ranks).isdigit() and int(str(ranks)) > 1:
        ending.refuse(
            "several-ranks",
            f"the command launches {ranks} ranks, and memfit can only run one; "
            "run the script as a single process",
        )


def _check_launches(module: ModuleType) -> None:
    launch_agent = module.launch_agent

    @functools.wraps(launch_agent)
    def checked(config: Any, *args: Any, **kwargs: Any) -> Any:
        _check(config.nproc_per_node * config.max_nodes)
        return launch_agent(config, *args, **kwargs)

    vars(module)["launch_agent"] = checked


def _check_process_groups(module: ModuleType) -> None:
    init_process_group = module.init_process_group

    @functools.wraps(init_process_group)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = args[3] if len(args) > 3 else kwargs.get("world_size", -1)
        _check(os.environ.get("WORLD_SIZE") if given == -1 else given)
        return init_process_group(*args, **kwargs)

    vars(module)["init_process_group"] = checked
