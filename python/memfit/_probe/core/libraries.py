"""The scout lists the libraries that it imports, and each warm parent imports them too.

A process that has started CUDA cannot be forked. So a module whose import starts it, as bitsandbytes' does,
is left to each trial, and a parent takes only what that module needs of other libraries.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from . import channel
from .imports import when_imported
from .patches import wrap
from .users_code import is_installed


def _is_library(name: str) -> bool:
    package = name.partition(".")[0]
    loaded = sys.modules.get(package)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(package)
    return spec is not None and is_installed(spec.origin or "")


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_an_import() -> bool:
    """For a finder. Libraries also ask whether others are installed, without importing them."""
    return any(frame.f_code.co_name == "_find_and_load_unlocked" for frame in itertools.islice(_callers(), 4))


class Lister:
    """Reports each library import that no other library's import caused, once it is done."""

    def __init__(self) -> None:
        self._process, self._environment = os.getpid(), dict(os.environ)
        self._outer, self._is_looking = "", False
        self._start_cuda: set[str] = set()
        when_imported("torch", lambda torch: wrap(torch.cuda, "_lazy_init", self._note_cuda))

    def _is_importing(self) -> bool:
        return bool(getattr(getattr(sys.modules.get(self._outer), "__spec__", None), "_initializing", False))

    def _note_cuda(self, original: Any) -> None:
        if not sys.modules["torch"].compiler.is_compiling() and self._is_importing():
            modules = (frame.f_globals for frame in _callers() if frame.f_code.co_name == "<module>")
            self._start_cuda.update(module.get("__name__", "") for module in modules)
        original()

    def find_spec(self, name: str, *_: Any) -> None:
        if self._is_looking or self._is_importing() or os.getpid() != self._process:
            return
        if not _is_an_import():
            return
        self._is_looking = True
        try:
            if _is_library(name):
                self._outer = name
                self._tell_when_done(name)
        finally:
            self._is_looking = False

    def _tell_when_done(self, name: str) -> None:
        # Libraries read variables as they load, and scripts set them just before.
        before, now, count = self._environment, os.environ, len(sys.modules)
        changed = {key: now.get(key) for key in {*before, *now} if now.get(key) != before.get(key)}
        path = list(map(str, sys.path))

        def tell(_module: ModuleType) -> None:
            needed = list(sys.modules.items())[count:] if name in self._start_cuda else []
            files = [
                (it, getattr(vars(module).get("__spec__"), "origin", None))
                for it, module in needed
                if type(module) is ModuleType
            ]
            modules = [name, *(it for it, file in files if file and is_installed(file))]
            channel.send(
                "import", modules=modules, left_out=sorted(self._start_cuda), environment=changed, path=path
            )

        when_imported(name, tell)


class _LeftOut(BaseException):
    """Not an `ImportError`, which a library would take to mean that the module is not installed."""


class Importer:
    def __init__(self) -> None:
        self._left_out: set[str] = set()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> None:
        if name in self._left_out and _is_an_import():
            raise _LeftOut

    def follow(self, record: dict[str, Any]) -> None:
        if record["kind"] == "import":
            self._left_out.update(record["left_out"])
            with _as_the_script_had_it(record["environment"], record["path"]):
                for name in record["modules"]:
                    self._import(name)

    def _import(self, name: str) -> None:
        packages = itertools.accumulate(name.split("."), "{}.{}".format)
        if name in sys.modules or not self._left_out.isdisjoint(packages):
            return
        before = set(sys.modules)
        try:
            importlib.import_module(name)
        except ImportError:  # The trial will meet the same error.
            pass
        except _LeftOut:
            # A package that was cut off would not know its finished parts when it is imported again.
            for part in sorted(sys.modules.keys() - before):
                if "." in part and part.rpartition(".")[0] not in sys.modules:
                    del sys.modules[part]
            self._left_out.add(name)

    def finish(self) -> None:
        sys.meta_path.remove(self)
        # Before its first kernel, Triton takes seconds to hash its own code.
        digest = getattr(sys.modules.get("triton.runtime.cache"), "triton_key", None)
        if digest and os.path.isdir(os.environ.get("TRITON_CACHE_DIR", "")):
            digest()


@contextlib.contextmanager
def _as_the_script_had_it(environment: dict[str, str | None], path: list[str]) -> Iterator[None]:
    """Lends an import the script's variables and path, and keeps what the import itself changes."""

    def assign(variables: dict[str, str | None]) -> None:
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    # Asking the runtime whether CUDA is there would make it unusable in forked children.
    lent = {**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    own_environment, own_path = {name: os.environ.get(name) for name in lent}, sys.path[:]
    assign(lent)
    sys.path[:] = path
    try:
        yield
    finally:
        sys.path[:] = own_path + [entry for entry in sys.path if entry not in path + own_path]
        assign({name: own_environment[name] for name in lent if os.environ.get(name) == lent[name]})
