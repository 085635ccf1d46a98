"""Sets the probe up in a new Python process, as the run's settings ask."""

from __future__ import annotations

import atexit
import os
import re
import shlex
import sys
from types import ModuleType

from . import integrations, stand_ins
from .core import bytecode, channel, crash, ending, offline, warm
from .core.imports import when_imported
from .learning import clock
from .trial import seeds, standing


def start() -> None:
    try:
        channel.connect(os.environ[channel.FOLDER_VARIABLE])
    except FileNotFoundError:
        # A process that outlived its run, or inherited the variable from one.
        return
    bytecode.share_between_trials(channel.setting("bytecode_folder"))
    if hint := os.environ.get("MEMFIT_OFFLINE_HINT"):
        atexit.register(offline.explain_failed_download, hint)
    atexit.register(crash.report)
    ending.install()
    integrations.install()
    if channel.setting("null_gpu"):
        stand_ins.install()
    when_imported("torch", _attach_to_torch)
    warm.start()
    # A warm parent comes here only in the trials that it forks.
    if channel.setting("trial"):
        seeds.install()
        standing.install()
        clock.install(channel.setting("trial")["steers"] and channel.setting("null_gpu"))


def _command_to_install(torch: ModuleType) -> str:
    """The plain version is the CUDA build. torchvision and torchaudio have to match it."""
    from importlib import metadata

    pins = [f"torch=={torch.__version__.partition('+')[0]}"]
    for name in ("torchvision", "torchaudio"):
        pins += [f"{name}=={it.version.partition('+')[0]}" for it in metadata.distributions(name=name)][:1]
    return f"{shlex.quote(sys.executable)} -m pip install --force-reinstall {' '.join(pins)}"


def _check_build(torch: ModuleType) -> None:
    if torch.version.cuda is None:
        build = "a ROCm" if getattr(torch.version, "hip", None) else "a CPU-only"
        ending.refuse(
            "cpu-only-torch",
            f"the job's torch {torch.__version__} is {build} build, and the null GPU runs PyTorch's "
            f"CUDA code. Its CUDA build needs no GPU: {_command_to_install(torch)}",
        )
    if int(torch.version.cuda.split(".")[0]) < 12:
        ending.refuse(
            "old-cuda",
            f"the job's torch {torch.__version__} is built for CUDA {torch.version.cuda}; "
            "install torch 2.5 or later built for CUDA 12 or 13",
        )


def _check_kernels(torch: ModuleType) -> None:
    """Machine code serves later cards of its own generation, and PTX all later ones."""
    builds, (major, minor) = torch._C._cuda_getArchFlags().split(), torch.cuda.get_device_capability(0)
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(builds)):
        built_for = divmod(int(number), 10)
        if built_for <= (major, minor) and (kind == "compute" or built_for[0] == major):
            return
    version, capability = torch.__version__, f"{major}.{minor}"
    channel.caveat("no-kernels", version=version, capability=capability, built_for=", ".join(builds))


def _attach_to_torch(torch: ModuleType) -> None:
    if not channel.setting("host_pool"):
        _check_build(torch)

    from . import advice, allocator, values
    from .learning import tensors
    from .ram import meter
    from .trial import cycle

    allocator.install()
    cycle.install()
    if integrations.gives_values():
        values.install()
        allocator.when_cuda_starts(tensors.install)
    if channel.setting("null_gpu") or channel.setting("host_pool"):
        meter.install()
    if channel.setting("null_gpu"):
        advice.install()
        allocator.when_cuda_starts(lambda: _check_kernels(torch))
    if channel.setting("explain"):
        from .recorder import launched

        launched.install()
