"""Which rank this run stands for."""

from __future__ import annotations

import os

from .. import channel, ending

# Read now, since the job may clear its environment.
_CHOSEN = os.environ.get("MEMFIT_PROBE_RANK")


def applies() -> bool:
    """Real runs have real peers."""
    return bool(channel.setting("null_gpu"))


def chosen_rank(world_size: int, ranks_per_node: int) -> int:
    """Does not return until memfit has planned for this many ranks."""
    if _CHOSEN is None:
        ending.stop("ranks", world_size=world_size, ranks_per_node=ranks_per_node)
    return min(int(_CHOSEN), world_size - 1)
