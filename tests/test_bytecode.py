"""Library modules without bytecode, as uv installs them, are compiled once."""

import os
import subprocess

import pytest

# Reports the value that it imports, whether that took a compilation, and the file that the code names.
JOB = """
import sys
compiled = []
sys.addaudithook(lambda event, details: compiled.append(str(details[1])) if event == "compile" else None)
import library
print(library.value(), library.__file__ in compiled, library.value.__code__.co_filename == library.__file__)
"""


def install(environment, value):
    packages = environment / "site-packages"
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "library.py").write_text(f"def value():\n    return {value}\n")
    os.utime(packages / "library.py", (1, 1))
    return packages


@pytest.fixture
def dry_run(memfit, tmp_path):
    def run(packages, *command):
        settings = {"PYTHONPATH": str(packages), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = command or memfit.script(JOB)
        return memfit("dry-run", "--gpu", "t4", "--", *command, env=settings).stdout.splitlines()

    return run


def test_the_processes_of_a_command_share_what_they_compile(dry_run, memfit, tmp_path):
    packages = install(tmp_path / "first", 1)
    job = subprocess.list2cmdline(memfit.script(JOB))
    assert dry_run(packages, "sh", "-c", f"{job}; {job}") == ["1 True True", "1 False True"]
    assert [path.name for path in packages.iterdir()] == ["library.py"]


def test_later_commands_and_other_environments_compile_only_what_changed(dry_run, tmp_path):
    assert dry_run(install(tmp_path / "first", 1)) == ["1 True True"]
    assert dry_run(install(tmp_path / "second", 1)) == ["1 False True"]
    assert dry_run(install(tmp_path / "second", 2)) == ["2 True True"]


# The second still loads, and gives another value.
@pytest.mark.parametrize("damage", [lambda saved: saved[:20], lambda saved: saved.replace(b"7777", b"7778")])
def test_a_damaged_cache_is_repaired(dry_run, tmp_path, damage):
    packages = install(tmp_path / "first", "'7777'")
    dry_run(packages)
    for path in (tmp_path / "cache" / "memfit" / "bytecode").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert dry_run(packages) + dry_run(packages) == ["7777 True True", "7777 False True"]
