"""Sets the probe up in a new Python process, as the run's settings ask."""

from __future__ import annotations

import os
from types import ModuleType

from . import bytecode, channel, ending, frameworks, guards, ranks, warm
from .imports import when_imported


def start() -> None:
    try:
        channel.connect(os.environ[channel.FOLDER_VARIABLE])
    except FileNotFoundError:
        # A process that outlived its run, or inherited the variable from one.
        return
    bytecode.share_between_trials(channel.setting("bytecode_folder"))
    guards.install()
    ranks.install()
    ending.install()
    frameworks.install()
    when_imported("torch", _attach_to_torch)
    warm.start()


def _check_build(torch: ModuleType) -> None:
    if torch.version.cuda is None:
        build = "a ROCm" if getattr(torch.version, "hip", None) else "a CPU-only"
        ending.refuse(
            "cpu-only-torch",
            f"the job's torch {torch.__version__} is {build} build, and the null GPU runs PyTorch's "
            "CUDA code; install a CUDA build of torch, which needs no GPU",
        )
    if int(torch.version.cuda.split(".")[0]) < 12:
        ending.refuse(
            "old-cuda",
            f"the job's torch {torch.__version__} is built for CUDA {torch.version.cuda}; "
            "install torch 2.5 or later built for CUDA 12 or 13",
        )


def _attach_to_torch(torch: ModuleType) -> None:
    if channel.setting("host_pool"):
        from .pool import trial

        trial.install_on_host()
    else:
        _check_build(torch)

    from . import cycle, memory

    memory.install()
    cycle.install()
    if channel.setting("null_gpu") and os.environ.get("MEMFIT_PROBE_VALUES") != "0":
        from . import values, weights

        values.install()
        weights.install()
    if channel.setting("null_gpu"):
        from . import advice

        advice.install()
    if channel.setting("explain"):
        from . import explain

        explain.install()
