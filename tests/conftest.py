"""Fixtures that run the installed `memfit` command as a user would."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from mock_hub import TOKEN, MockHub

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
MEMFIT = Path(os.environ.get("MEMFIT_PROGRAM") or Path(sys.executable).with_name("memfit"))
MIB = 1 << 20
GIB = 1 << 30

# Third-party telemetry and cloud probes stay off in everything that the tests start.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
    TPU_SKIP_MDS_QUERY="1",
    VLLM_NO_USAGE_STATS="1",
    YOLO_AUTOINSTALL="false",
    YOLO_OFFLINE="true",
)

# Tests run side by side, so neither OpenMP's idle threads nor a second trial may take another test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("MEMFIT_JOBS", "1")

# A shell ignores these in a background command, as nohup does SIGHUP, and the jobs would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--update-manual", action="store_true", help="rewrite the output that the manual shows")


def pytest_itemcollected(item):
    if item.path.is_relative_to(ROOT / "tests" / "unit"):
        item.add_marker("quick")


class Memfit:
    """Runs memfit in a test's own folder."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, env=None, timeout=600, **options):
        return subprocess.run(
            [MEMFIT, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            **options,
        )

    def json(self, command, *arguments, code=0, **options):
        """The JSON answer of a command that must end with `code`."""
        result = self(command, "--json", *arguments, **options)
        assert result.returncode == code, result.stdout + result.stderr
        return json.loads(result.stdout)

    def script(self, source, name="job.py"):
        """Saves a Python script, and returns the command that runs it."""
        (self.folder / name).write_text(textwrap.dedent(source))
        return [sys.executable, name]


@pytest.fixture
def memfit(tmp_path):
    return Memfit(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub that jobs are pointed at. The user's cache and memfit's are new and empty."""
    server = MockHub(tmp_path / "served")
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    environment = {
        "HF_ENDPOINT": server.address,
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_DISABLE_XET": 1,
        "HF_TOKEN": TOKEN,
        "XDG_CACHE_HOME": tmp_path / "caches",
        "no_proxy": "127.0.0.1,localhost",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.close()


@pytest.fixture
def shared():
    """The folder of other people's snapshots, which are not part of this repository."""
    if "MEMFIT_SHARED" not in os.environ:
        pytest.skip("MEMFIT_SHARED is not set")
    return Path(os.environ["MEMFIT_SHARED"])


def python_of(environment):
    """The Python of one of the environments that `scripts/test --slow` makes."""
    variable = f"MEMFIT_{environment.upper()}_PYTHON"
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


@pytest.fixture(params=["newest-torch", pytest.param("oldest-torch", marks=pytest.mark.slow)])
def python(request):
    """A Python for the job, with either end of the supported releases of torch."""
    return sys.executable if request.param == "newest-torch" else python_of("cuda12")


def slow(*cases):
    """Cases of a parametrised test that only `scripts/test --slow` runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def exact_card(memory):
    """Flags for a card whose budget is all of `memory`."""
    return ["--gpu", "rtx-4090", "--memory", memory, "--fraction", "1", "--overhead", "0"]


def caveat_codes(answer):
    return {caveat["code"] for caveat in answer["caveats"]}
