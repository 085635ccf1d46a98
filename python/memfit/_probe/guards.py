"""Keeps a dry run's junk off the Hugging Face Hub and out of experiment trackers.

The launcher sets the libraries' own switches. These guards cover what has no switch, and the
arguments that win over one.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from .imports import when_imported

# Training scripts call these on their way, so they seem to succeed. Any other change is an error.
_HUB_COMMITS = (
    "create_commit",
    "delete_file",
    "delete_files",
    "delete_folder",
    "upload_file",
    "upload_folder",
)
_HUB_STEPS = ("create_branch", "create_tag", "preupload_lfs_files", "upload_large_folder")
_HUB_HOSTS = ("huggingface.co", "hf.co")
_OFFLINE_ERRORS = ("gaierror", "ConnectionError", "LocalEntryNotFoundError", "OfflineModeIsEnabled")
_OFFLINE_CODES = (errno.ENETUNREACH, errno.ECONNREFUSED)


class UploadBlockedError(RuntimeError):
    """A request would have changed something on the Hub."""


def install() -> None:
    when_imported("huggingface_hub.hf_api", _skip_hub_uploads)
    when_imported("requests", lambda module: _screen_requests(module, "Session"))
    for client in ("httpx", "httpx2"):
        when_imported(client, lambda module: _screen_requests(module, "Client", "AsyncClient"))
    when_imported("wandb", _disable_wandb)
    when_imported("neptune", lambda module: _force(module, "init_run", mode="offline"))
    when_imported("mlflow.tracking._tracking_service.utils", _keep_mlflow_local)
    if "MEMFIT_OFFLINE_HINT" in os.environ:
        atexit.register(_explain_failed_download, os.environ["MEMFIT_OFFLINE_HINT"])


def _explain_failed_download(hint: str) -> None:
    """Follows the traceback of a job that died for want of the network, when no launcher reads it."""
    error: BaseException | None = getattr(sys, "last_value", None)
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if type(error).__name__ in _OFFLINE_ERRORS or getattr(error, "errno", None) in _OFFLINE_CODES:
            print(f"memfit: {hint}", file=sys.stderr)
            return
        error = error.__cause__ or error.__context__


@functools.cache
def _say_skipped() -> None:
    print("memfit: uploads to the Hugging Face Hub are blocked in a dry run, and skipped", file=sys.stderr)


def _skip_hub_uploads(hub: Any) -> None:
    def repository(endpoint: str, repo_id: str, repo_type: str | None) -> str:
        kind = f"{repo_type}s/" if repo_type in ("dataset", "space") else ""
        owner = "" if "/" in repo_id else "dry-run/"
        return f"{endpoint}/{kind}{owner}{repo_id}"

    def created(api: Any, repo_id: str = "", *_: Any, repo_type: str | None = None, **__: Any) -> Any:
        return hub.RepoUrl(repository(api.endpoint, repo_id, repo_type), endpoint=api.endpoint)

    def committed(*_: Any, **__: Any) -> Any:
        commit = "0" * 40
        url = f"{repository(hub.constants.ENDPOINT, 'skipped', None)}/commit/{commit}"
        return hub.CommitInfo(commit_url=url, commit_message="", commit_description="", oid=commit)

    results: dict[str, Callable[..., Any]] = {"create_repo": created}
    results.update(dict.fromkeys(_HUB_COMMITS, committed))
    results.update(dict.fromkeys(_HUB_STEPS, lambda *_, **__: None))
    for name, result in results.items():
        if hasattr(hub.HfApi, name):
            setattr(hub.HfApi, name, _skipped(getattr(hub.HfApi, name), result))
            # The module's functions are methods of one instance, bound before this ran.
            setattr(hub, name, getattr(hub.api, name))


def _skipped(method: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def skip(api: Any, *arguments: Any, run_as_future: bool = False, **options: Any) -> Any:
        _say_skipped()
        value = result(api, *arguments, **options)
        return api.run_as_future(lambda: value) if run_as_future else value

    return skip


def _screen_requests(library: ModuleType, *clients: str) -> None:
    def screened(send: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(send)
        def screen(client: Any, request: Any, *arguments: Any, **options: Any) -> Any:
            if _changes_hub(request):
                raise UploadBlockedError(
                    "uploads to the Hugging Face Hub are blocked in a dry run: "
                    f"{request.method} {urlsplit(str(request.url)).path}"
                )
            return send(client, request, *arguments, **options)

        return screen

    for name in clients:
        # The job may have a module of its own with the library's name.
        with contextlib.suppress(AttributeError):
            client = getattr(library, name)
            client.send = screened(client.send)


def _changes_hub(request: Any) -> bool:
    url = urlsplit(str(request.url))
    # Large files go to another host, outside Python, with a token that is asked for first.
    if "/xet-write-token" in url.path:
        return True
    if request.method in ("GET", "HEAD", "OPTIONS") or "/paths-info" in url.path:
        return False
    if url.path.endswith("/api/validate-yaml"):
        return False
    from_hub_client = "hf_hub/" in str(request.headers.get("user-agent", ""))
    return (
        url.hostname in _HUB_HOSTS
        or url.netloc == urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc
        or (from_hub_client and ("/api/" in url.path or "/info/lfs/" in url.path))
    )


def _force(library: ModuleType, name: str, **forced: Any) -> None:
    """Makes a library's function take these arguments, whatever the script passes."""
    function = getattr(library, name, None)
    if callable(function):
        forcing = functools.wraps(function)(lambda *given, **named: function(*given, **{**named, **forced}))
        setattr(library, name, forcing)


def _disable_wandb(wandb: Any) -> None:
    # An empty `wandb` folder of earlier runs also imports under this name.
    if hasattr(wandb, "login"):
        _force(wandb, "init", mode="disabled")
        wandb.login = functools.wraps(wandb.login)(lambda *_, **__: True)


def _keep_mlflow_local(tracking: Any) -> None:
    """Points a script that names a tracking server at the store in the job's private view."""
    store = os.environ.get("MLFLOW_TRACKING_URI", "")

    def keeping_local(function: Callable[..., Any]) -> Callable[..., Any]:
        def local(value: Any) -> Any:
            is_address = isinstance(value, str) and not value.startswith(("file:", "sqlite:"))
            return store if is_address and ("://" in value or value == "databricks") else value

        return functools.wraps(function)(
            lambda *given, **named: function(*map(local, given), **{k: local(v) for k, v in named.items()})
        )

    for name in ("set_tracking_uri", "_resolve_tracking_uri"):
        if store.startswith("file:") and hasattr(tracking, name):
            setattr(tracking, name, keeping_local(getattr(tracking, name)))
