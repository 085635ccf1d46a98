"""Forks trials from a parent that has done the job's imports, which are most of a trial's time.

The first trial starts cold and lists the libraries that it imports. The warm parent is the same
command, held before its script starts, and imports them alongside. Each forked child takes its
values into `sys.argv` and returns from `sitecustomize`, so Python starts the script as usual.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import re
import shutil
import signal
import sys
import threading
import time
from typing import Any

from ..ram import pages
from . import channel, ending, libraries

_ROLE_VARIABLE = "MEMFIT_PROBE_ROLE"
_LAUNCHERS = (
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "deepspeed",
    "ds",
    "torch.distributed.launch",
    "torch.distributed.run",
    "torchrun",
)
_POLL_SECONDS = 0.004
_PR_SET_CHILD_SUBREAPER = 36


def start() -> None:
    if _is_launcher():
        # The role goes to the worker that it becomes.
        return
    # Taken out, so that only the command's own process has a role and its subprocesses have none.
    role = os.environ.pop(_ROLE_VARIABLE, None)
    if role == "scout":
        sys.meta_path.insert(0, libraries.Lister())
    elif role == "parent":
        _Parent().serve()


def _is_launcher() -> bool:
    arguments = getattr(sys, "orig_argv", [])
    module = arguments[arguments.index("-m") + 1] if sys.argv[:1] == ["-m"] and "-m" in arguments else None
    return (module or os.path.basename(sys.argv[0] if sys.argv else "")) in _LAUNCHERS


class _Lines:
    """Follows a file of JSON lines that another process appends to."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0

    def new(self) -> list[dict[str, Any]]:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        return [json.loads(line) for line in whole.splitlines()]


class _Parent:
    def __init__(self) -> None:
        self._orders = _Lines(channel.path("orders.jsonl"))
        self._scout = _Lines(channel.setting("scout_records"))

    def serve(self) -> None:
        """Returns only in a forked trial."""
        for name, count in channel.setting("placeholders").items():
            if sum(argument.count(f"{{{name}}}") for argument in sys.argv[1:]) != count:
                self._retire(f"{name} is not among the script's arguments")
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._import_alongside_scout()
        self._check_forking_is_safe()
        gc.freeze()
        channel.send("ready")
        while True:
            for order in self._orders.new():
                if order["kind"] == "trial" and self._fork_trial(order):
                    return
            time.sleep(_POLL_SECONDS)

    def _retire(self, reason: str) -> None:
        if channel.setting("verbose"):
            os.write(2, f"memfit: trials start afresh, since {reason}\n".encode(errors="replace"))
        channel.send("retired", reason=reason)
        ending.exit_at_once(0)

    def _import_alongside_scout(self) -> None:
        scout_ended, importer = False, libraries.Importer()
        while not scout_ended:
            time.sleep(_POLL_SECONDS)
            scout_ended = bool(self._orders.new())
            for record in self._scout.new():
                try:
                    importer.follow(record)
                except BaseException as error:
                    self._retire(f"importing {record['modules'][0]} raised {error!r}")
        importer.finish()

    def _check_forking_is_safe(self) -> None:
        if any(thread.name != "MainThread" for thread in threading.enumerate()):
            self._retire("an import started a thread")
        child = os.fork()
        if child == 0:
            healthy = False
            try:
                # A thread pool that was used before the fork hangs after it.
                signal.alarm(5)
                torch: Any = sys.modules.get("torch")
                healthy = torch is None or (
                    not torch.cuda._is_in_bad_fork() and bool(torch.ones(1 << 20).sum() > 0)
                )
            finally:
                ending.exit_at_once(0 if healthy else 1)
        if os.waitpid(child, 0)[1] != 0:
            self._retire("an import started CUDA or a thread pool")

    def _fork_trial(self, order: dict[str, Any]) -> bool:
        """True in the child. The parent returns when the trial and its processes have ended."""
        sys.stdout.flush()
        sys.stderr.flush()
        pages.keep_libraries_for_forks()
        child = os.fork()
        if child == 0:
            _become_trial(order["folder"], order["values"], order["replacements"])
            return True
        while True:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                break
            if self._orders.new():
                os.kill(child, signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        channel.send("ended", wait_status=status, reusable=_reap_descendants())
        return False


def _become_trial(folder: str, values: dict[str, str], replacements: list[list[str]]) -> None:
    os.setsid()
    channel.connect(folder)
    output = os.open(channel.path("output.log"), os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    # In place, since libraries keep a reference to the list.
    for arguments in (sys.argv, getattr(sys, "orig_argv", [])):
        arguments[:] = [
            re.sub(r"\{([^{}]*)\}", lambda it: values.get(it[1], it[0]), word) for word in arguments
        ]
    for source, target in replacements:
        shutil.copyfile(source, target)
        # Bytecode is stale only if the second or the size differs.
        with contextlib.suppress(PermissionError):
            os.utime(target, (time.time(), time.time() + 2))


def _reap_descendants() -> bool:
    """False if one has left the trial's process group and lives on."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        try:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(_POLL_SECONDS)
        except ChildProcessError:
            return True
    return False
