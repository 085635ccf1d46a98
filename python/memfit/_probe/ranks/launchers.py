"""Has torchrun, and the launchers built on it, become one worker instead of starting them all."""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType
from typing import Any

from . import plan


def replace_agent(module: ModuleType) -> None:
    launch_agent = module.launch_agent

    @functools.wraps(launch_agent)
    def become_worker(config: Any, entrypoint: Any, args: list[Any], *more: Any, **options: Any) -> Any:
        world_size = config.nproc_per_node * config.max_nodes
        if not plan.applies():
            return launch_agent(config, entrypoint, args, *more, **options)
        rank = plan.chosen_rank(world_size, config.nproc_per_node) if world_size > 1 else 0
        os.environ.update(_worker_variables(config, rank, world_size))
        if callable(entrypoint):
            return {rank: entrypoint(*args)}
        words = [str(word).replace("${local_rank}", os.environ["LOCAL_RANK"]) for word in args]
        sys.stdout.flush()
        sys.stderr.flush()
        os.execvp(entrypoint, [entrypoint, *words])

    vars(module)["launch_agent"] = become_worker


def _worker_variables(config: Any, rank: int, world_size: int) -> dict[str, str]:
    node, local_rank = divmod(rank, config.nproc_per_node)
    variables = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node,
        "WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "GROUP_WORLD_SIZE": config.max_nodes,
        "ROLE_NAME": config.role,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
    }
    return {name: str(value) for name, value in variables.items()}


def give_accelerate_its_devices(module: ModuleType) -> None:
    """With one device in sight, `accelerate launch --num_processes 8` would quietly start one process."""
    validate = module._validate_launch_command

    @functools.wraps(validate)
    def planned(args: Any) -> Any:
        result = validate(args)
        if plan.applies() and not args.cpu and (args.num_processes or 1) > 1:
            plan.chosen_rank(args.num_processes, max(args.num_processes // (args.num_machines or 1), 1))
        return result

    vars(module)["_validate_launch_command"] = planned
