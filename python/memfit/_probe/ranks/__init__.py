"""Lets one process stand for one rank of a distributed job.

The first process to learn that the job has several ranks tells memfit, which starts it again
with that many devices and names the rank to run.
"""

from __future__ import annotations

from ..imports import when_imported
from . import groups, launchers, sharding

__all__ = ["install"]


def install() -> None:
    when_imported("torch.distributed.launcher.api", launchers.replace_agent)
    when_imported("accelerate.commands.launch", launchers.give_accelerate_its_devices)
    when_imported("torch.distributed.distributed_c10d", groups.stand_in_for_peers)
    when_imported("torch.distributed.tensor._sharding_prop", sharding.skip_repeated_scans)
