"""Stands in for packages that take `nvcc` to install. See docs/packages.md.

The finder here is the last on `sys.meta_path`, so it hears only of what is not installed.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from ..core import channel
from . import failed_imports


class _StandIn(NamedTuple):
    package: str  # As `--with` names it.
    distribution: str
    version: str


_STAND_INS = {
    "flash_attn": _StandIn("flash-attn", "flash_attn", "2.8.3"),
    "flash_attn_interface": _StandIn("flash-attn", "flash_attn_3", "3.0.0"),
    "xformers": _StandIn("xformers", "xformers", "0.0.29.post1"),
    "apex": _StandIn("apex", "apex", "0.1"),
}
# The modules that get the public names of each file here. The packages above them are otherwise empty.
_FILES = {
    "flash2": ("flash_attn", "flash_attn.flash_attn_interface"),
    "flash3": ("flash_attn_interface",),
    "flash_padding": ("flash_attn.bert_padding",),
    "flash_layers": (
        "flash_attn.layers.rotary",
        "flash_attn.losses.cross_entropy",
        "flash_attn.ops.triton.cross_entropy",
        "flash_attn.ops.triton.layer_norm",
        "flash_attn.ops.triton.rotary",
    ),
    "xformers": (
        "xformers.ops",
        "xformers.ops.fmha",
        "xformers.ops.fmha.attn_bias",
        "xformers.ops.swiglu_op",
    ),
    "apex": (
        "apex.normalization",
        "apex.normalization.fused_layer_norm",
        "apex.optimizers",
        "apex.optimizers.fused_adam",
        "apex.optimizers.fused_lamb",
        "apex.optimizers.fused_sgd",
    ),
}
_FILE_OF = {module: file for file, modules in _FILES.items() for module in modules}
# Jobs try FlashAttention 1's names first, and the real version 2 lacks them too.
_OF_OLD_VERSIONS = ("flash_attn_unpadded", "flash_attn.flash_attention")
# These are built for CUDA, have no stand-in, and change a job's memory.
_WITHOUT_STAND_IN = (
    "MultiScaleDeformableAttention",
    "causal_conv1d",
    "fused_ssim",
    "grouped_gemm",
    "mamba_ssm",
    "natten",
    "sageattention",
    "selective_scan_cuda",
    "tinycudann",
    "transformer_engine",
)


def install() -> None:
    sys.meta_path.append(_Finder())


@functools.cache
def _is_hopper() -> bool:
    """Asks NVML, since a process that has started CUDA cannot be forked."""
    nvml, device, major = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), ctypes.c_int()
    nvml.nvmlInit_v2()
    nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device))
    nvml.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(ctypes.c_int()))
    return major.value == 9


def _suits_the_card(top: str) -> bool:
    return top != "flash_attn_interface" or _is_hopper()


def _is_wanted(top: str) -> bool:
    return _STAND_INS[top].package in channel.setting("elsewhere")["packages"] and _suits_the_card(top)


class _Finder:
    """Also the loader of what it finds."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if name in _WITHOUT_STAND_IN:
            failed_imports.note(name, name)
        if top not in _STAND_INS or (name != top and not self._has_loaded(top)):
            return None
        package = _STAND_INS[top].package
        if _is_wanted(top):
            if any(f"{module}.".startswith(f"{name}.") for module in _FILE_OF):
                # Every module is a package, so that a missing name in `from ... import` comes here too.
                return ModuleSpec(name, self, origin="memfit's stand-in", is_package=True)  # type: ignore[arg-type]
            if not any(old in name for old in _OF_OLD_VERSIONS):
                failed_imports.note(package, name)
        elif _suits_the_card(top):
            channel.send_once("lacks", package=package)
            # Falling back from FlashAttention 3 to a real version 2 changes little.
            if top != "flash_attn_interface" or not PathFinder.find_spec("flash_attn"):
                failed_imports.note(package)
        return None

    def _has_loaded(self, top: str) -> bool:
        return getattr(sys.modules.get(top), "__loader__", None) is self

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _STAND_INS:
            channel.caveat("stood-in", library=_STAND_INS[name].package)
            vars(module)["__version__"] = _STAND_INS[name].version
        if name in _FILE_OF:
            file = importlib.import_module(f".{_FILE_OF[name]}", __name__)
            vars(module).update({public: getattr(file, public) for public in file.__all__})
        # The real packages import their parts, so `import apex` gives `apex.optimizers`.
        for part in _FILE_OF:
            if part.rpartition(".")[0] == name:
                importlib.import_module(part)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Libraries check a package's version, and its distribution's name, before they import it."""
        asked = (getattr(context, "name", None) or "").lower().replace("-", "_")
        for top, stand_in in _STAND_INS.items():
            if asked not in ("", stand_in.distribution) or PathFinder.find_spec(top):
                continue
            if _is_wanted(top):
                yield _distribution(top, stand_in)
            elif asked and _suits_the_card(top):
                channel.send_once("lacks", package=stand_in.package)


def _distribution(top: str, stand_in: _StandIn) -> Any:
    from importlib import metadata  # It takes longer to import than the probe does.
    from pathlib import Path

    header = f"Metadata-Version: 2.1\nName: {stand_in.distribution}\nVersion: {stand_in.version}\n"

    class Distribution(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            return {"METADATA": header, "top_level.txt": top}.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return Distribution()
