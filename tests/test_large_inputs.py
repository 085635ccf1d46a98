"""A large or deeply nested file for `--set`, or as a notebook, is handled or refused within a small cap."""

import json
import resource
import sys

import pytest

pytestmark = pytest.mark.quick
MB = 10**6


def notebook(source="size = 1", outputs="[]"):
    return f'{{"cells": [{{"cell_type": "code", "source": {json.dumps(source)}, "outputs": {outputs}}}]}}'


def aliases(count):
    keys = "".join(f"  k{number}: 1\n" for number in range(count))
    return f"size: 1\nbase: &base\n{keys}" + "".join(f"a{number}: *base\n" for number in range(count))


# Each with the limit that its refusal names, or None if it is handled.
FILES = {
    "many.json": (lambda: json.dumps({"size": 1, "rows": [1] * 6 * MB}), "250,000 values"),
    "long.json": (lambda: json.dumps({"size": 1, "text": "x" * 19 * MB}), None),
    "deep.json": (lambda: "[" * MB, "100 levels"),
    "keys.json": (lambda: json.dumps({"size": 1, "k" * MB: [1] * 10_000}), "64 MiB"),
    "aliases.yaml": (lambda: aliases(3000), "250,000 values"),
    "some.yaml": (lambda: aliases(300), None),
    "deep.yaml": (lambda: "[" * 100_000, "100 levels"),
    "large.toml": (lambda: "size = 1\n" + "#" * 2 * MB, "1 MiB"),
    "nested.py": (lambda: "size = " + "{'a': " * 17_000 + "1" + "}" * 17_000, "100 levels"),
    "chained.py": (lambda: "size = " + "a = " * 30_000 + "1", "100 levels"),
    "sum.py": (lambda: "size = 1\ntotal = 1" + " + f(a=1)" * 10_000, None),
    "pictures.ipynb": (lambda: notebook(outputs=json.dumps(["x" * MB] * 40 + [float("nan")])), None),
    "huge.ipynb": (lambda: notebook(outputs=json.dumps(["x" * MB] * 110)), "100 MiB"),
    "deep.ipynb": (lambda: notebook(outputs="[" * 100_000 + "]" * 100_000), "100 levels"),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (700 * MB, 700 * MB))


@pytest.mark.parametrize("name", FILES)
def test_a_file_to_change(memfit, tmp_path, name):
    make, limit = FILES[name]
    (tmp_path / name).write_text(make())
    job = ["sh", "-c", f"head -c 80 {name}"]
    result = memfit("dry-run", "--gpu", "t4", "--set", f"{name}:size=64", "--", *job, preexec_fn=capped)
    (tmp_path / name).unlink()
    assert result.returncode == (2 if limit else 0), result.stderr
    assert f"limit of {limit}" in result.stderr if limit else "64" in result.stdout


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".ipynb")])
def test_a_notebook_to_run(memfit, tmp_path, name):
    make, limit = FILES[name]
    (tmp_path / name).write_text(make().replace("size = 1", "print(6 * 7)"))
    path = {"PATH": f"{sys.executable.rpartition('/')[0]}:/usr/bin:/bin"}
    result = memfit("dry-run", "--gpu", "t4", "--", name, env=path, preexec_fn=capped)
    (tmp_path / name).unlink()
    assert (result.returncode, result.stdout) == ((2, "") if limit else (0, "42\n")), result.stderr
    assert "Traceback" not in result.stderr and (not limit or f"limit of {limit}" in result.stderr)


def test_pyyaml_reads_a_small_rate_as_a_number(memfit, tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 0.1\ndecay: !!float 1e-2\nlayers: [1,\n2]\n")
    job = memfit.script("import yaml; print(yaml.safe_load(open('a.yaml')))")
    result = memfit(
        "dry-run", "--gpu", "t4", "--set", "a.yaml:lr=1e-4", "--set", "a.yaml:decay=0", "--", *job
    )
    assert result.stdout == "{'lr': 0.0001, 'decay': 0.0, 'layers': [1, 2]}\n", result.stderr
