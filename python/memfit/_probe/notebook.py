"""Runs a notebook's code cells as the job, as "Run All" does. A cell is the file `study.ipynb, cell 3`."""

from __future__ import annotations

import importlib
import importlib.util
import json
import linecache
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .core import channel, ending

# These only time their code, and would hide its lines.
_TIMING = re.compile(r"\A\s*?%%time *$|^([ \t]*)%time +", re.MULTILINE)
# Without IPython these have nothing to set up: they are about showing figures, and editing while it runs.
_NEEDLESS = re.compile(
    r"^([ \t]*)%(matplotlib|autoreload|(re)?load_ext +autoreload|config +InlineBackend)\b.*", re.MULTILINE
)
_MAGIC = re.compile(r"^\s*([%!]|\w+\s*=\s*[%!])", re.MULTILINE)


def _cells(path: Path) -> dict[str, str]:
    """The launcher has read the notebook."""
    sources = [it.replace("\r\n", "\n") for it in json.loads(Path(channel.path("cells.json")).read_bytes())]
    untimed = (
        _TIMING.sub(lambda found: found[1] or "\n" * found[0].count("\n"), source) for source in sources
    )
    return {f"{path}, cell {number}": source for number, source in enumerate(untimed, 1)}


def _run_in_ipython(cells: dict[str, str]) -> None:
    """It also keeps what a kernel keeps, such as each cell's result in `Out`."""
    compilers = importlib.import_module("IPython.core.compilerop")
    shells = importlib.import_module("IPython.core.interactiveshell")
    settings = importlib.import_module("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    running: list[str] = []

    class Compiler(compilers.CachingCompiler):  # type: ignore[misc, name-defined]
        def get_code_name(self, *args: Any) -> Any:
            return running.pop() if running else super().get_code_name(*args)

    class Shell(shells.InteractiveShell):  # type: ignore[misc, name-defined]
        def enable_gui(self, gui: Any = None) -> None:
            pass

        def showtraceback(self, *_: Any, **__: Any) -> None:
            """Python prints it, once the cell has failed."""

    shell = Shell.instance(config=settings, compiler_class=Compiler)
    # IPython drops blank lines at a cell's start, which would move every line.
    for name, source in cells.items():
        running[:] = [name]
        shell.run_cell(
            source if "%%" in source else re.sub(r"\A[ \t]*\n", "#\n", source), store_history=True
        ).raise_error()


def _run_plainly(cells: dict[str, str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["display"] = print
    for name, typed in cells.items():
        source = _NEEDLESS.sub(r"\1pass", typed)
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        try:
            code = compile(source, name, "exec", dont_inherit=True)
        except SyntaxError:
            if _MAGIC.search(source):
                ending.refuse(
                    "no-ipython", f"{name} has a magic, and {sys.executable} has no IPython; install it"
                )
            raise
        exec(code, vars(main))


def _main() -> None:
    path = Path(sys.argv[1]).absolute()
    cells = _cells(path)
    os.chdir(path.parent)
    sys.path[0], sys.argv[:] = str(path.parent), sys.argv[1:]
    (_run_in_ipython if importlib.util.find_spec("IPython") else _run_plainly)(cells)


if __name__ == "__main__":
    _main()
