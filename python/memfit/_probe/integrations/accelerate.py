"""Accelerate 1: with one device in sight, `launch --num_processes 8` would quietly start one process."""

from typing import Any

from ..core import ranks
from ..core.patches import wrap
from ..values import weights


def give_devices(launch: Any) -> None:
    def planned(validate: Any, args: Any) -> Any:
        result = validate(args)
        if not args.cpu and (args.num_processes or 1) > 1:
            ranks.chosen_rank(args.num_processes, max(args.num_processes // (args.num_machines or 1), 1))
        return result

    wrap(launch, "_validate_launch_command", planned)


def skip_weights(fsdp: Any) -> None:
    """It casts the whole model to fp32 on the host, and only then shards it."""
    if hasattr(fsdp, "fsdp2_prepare_model"):
        weights.skip_in(fsdp, "fsdp2_prepare_model")
