"""memfit installed outside the checkout, with no torch, answers for a job in another environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, exact_card, slow

TOOLS = Path(sys.executable).parent
JOB = "import sys, torch; torch.empty(int(sys.argv[1]), 10 << 20, dtype=torch.uint8, device='cuda')"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(_folder, _monkeypatch):
    wheels = (ROOT / "target" / "wheel").glob("*.whl")
    return next(wheels, None) or pytest.skip("scripts/setup has built no wheel")


def manylinux_wheel(_folder, _monkeypatch):
    """The script fails unless auditwheel accepts it."""
    wheel = ROOT / run(ROOT / "scripts" / "wheel").strip()
    assert "manylinux_2_28" in wheel.name
    return wheel


def git_url(folder, monkeypatch):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a Git checkout")
    # This builds everything from nothing, so it skips the optimiser.
    monkeypatch.setenv("MATURIN_PEP517_ARGS", "--profile dev")
    monkeypatch.setenv("CARGO_PROFILE_DEV_DEBUG", "false")
    monkeypatch.setenv("CARGO_INCREMENTAL", "0")
    monkeypatch.setenv("UV_CACHE_DIR", str(folder / "cache"))
    return f"git+file://{ROOT}"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", [built_wheel, *slow(manylinux_wheel, git_url)])
def test_a_separate_installation_runs_fit(tmp_path, monkeypatch, source):
    home = tmp_path / "tool env"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(TOOLS / "uv", "pip", "install", "--python", home / "bin/python", source(tmp_path, monkeypatch))
    assert not list(home.glob("lib/*/site-packages/torch"))

    python = os.environ.get("MEMFIT_CUDA12_PYTHON", sys.executable)
    fit = [home / "bin/memfit", "fit", "--json", *exact_card("1GiB"), "--", python, "-c", JOB, "{batch}"]
    assert json.loads(run(*fit, cwd=tmp_path))["batch_size"] == 102


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_errors_cross_the_native_libraries_of_the_manylinux_wheel(tmp_path):
    """Another linker builds it, so the tests in which exceptions pass through Rust run on it too."""
    run(
        TOOLS / "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        "--target",
        tmp_path,
        manylinux_wheel(None, None),
    )
    wheel = {"PYTHONPATH": str(tmp_path), "MEMFIT_PROGRAM": str(tmp_path / "memfit/_native/memfit")}
    tests = [f"tests/test_{name}.py" for name in ("pool", "limit", "api")]
    run(sys.executable, "-m", "pytest", "-q", "-m", "not slow", *tests, cwd=ROOT, env={**os.environ, **wheel})
