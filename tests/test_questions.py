"""Sizes that live in files, tables of variants, notebooks, `memfit.fit` and `memfit.explain`."""

import json
import re
import sys

import memfit as package
import pytest
from conftest import GIB, MIB, exact_card
from memfit._asking import OPTIONS

CARD = exact_card("1GiB")
# Takes so many MiB from the driver, with no torch.
TAKE = """
import ctypes, sys
def take(size):
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0)
    driver.cuCtxSetCurrent(handle)
    if driver.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(size << 20)):
        sys.exit("out of memory")
"""


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Study"}, *code], "nbformat": 4})


@pytest.fixture
def on_path(monkeypatch):
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "saved", "key", "reading"),
    [
        (
            "a.yaml",
            "\ufeffbase: &base\r\n  size: 1 # é\r\ntrain:\r\n  <<: *base\r\n",
            "train.size",
            "yaml.safe_load(file)",
        ),
        ("a.toml", "[train]\r\nsize = 1\r\n", "train.size", "tomllib.load(file)"),
        ("a.json", '\ufeff{"train": {"size": "auto"}}', "train.size", "json.load(file)"),
        ("settings.py", "SIZE = 1\r\n", "SIZE", "{'train': {'size': __import__('settings').SIZE}}"),
    ],
)
def test_a_size_in_a_file_gives_the_command_lines_answer(memfit, tmp_path, name, saved, key, reading):
    (tmp_path / name).write_bytes(saved.encode())
    (tmp_path / name).chmod(0o444)
    before = (tmp_path / name).stat()
    job = memfit.script(
        f"{TAKE}import json, tomllib, yaml\nfile = open({name!r}, 'rb')\n"
        f"take(100 * {reading}['train']['size'])"
    )
    answer = memfit.json("fit", *CARD, "--set", f"{name}:{key}={{batch}}", "--", *job)
    assert answer["batch_size"] == 10 and answer["forked_runs"] > 0
    assert (tmp_path / name).read_bytes() == saved.encode()
    assert (tmp_path / name).stat()[:-3] == before[:-3] and (
        tmp_path / name
    ).stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.quick
def test_a_shell_sees_the_value_and_it_stays_text(memfit, tmp_path):
    (tmp_path / "a:b=c.yaml").write_text("name: x\nsize: 1\n")
    settings = ["--set", "a:b=c.yaml:name=$(touch made) {other}", "--set", "a:b=c.yaml:size=2"]
    result = memfit("dry-run", "--gpu", "t4", *settings, "--", "cat", "a:b=c.yaml")
    assert result.stdout == 'name: "$(touch made) {other}"\nsize: 2\n'


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "job.py:SIZE={batch}"], "`SIZE@1` (line 1), `SIZE@2` (line 2)"),
        (["--set", "job.py:SISE=1"], "has no value `SISE`; give one of `SIZE@1`"),
        (["--set", "gone.yaml:a=1"], "gone.yaml cannot be read"),
        (["--set", "job.py"], "give FILE:KEY=VALUE"),
        (["--vary", "length=1,2"], "needs {length}"),
        (["--vary", "batch=1,2"], "is searched"),
        (["--search", "length"], "needs {length}"),
    ],
)
def test_a_wrong_question_names_the_next_step(memfit, flags, words):
    result = memfit("fit", *CARD, *flags, "--", *memfit.script("SIZE = 1\nSIZE = 2\n"))
    assert result.returncode == 2 and words in result.stderr, result.stderr


@pytest.mark.quick
def test_variants_make_one_table_and_a_size_is_called_by_its_name(memfit):
    job = memfit.script(TAKE + "assert sys.argv[4] == '{batch}'\ntake(eval('*'.join(sys.argv[1:4])))")
    flags = [*CARD, "--search", "length", "--vary", "width=10,bad", "--vary", "depth=2,5"]
    command = [*job, "{length}", "{width}", "{depth}", "{batch}"]
    answer = memfit.json("fit", *flags, "--", *command)
    found = [(row["values"], row["batch_size"], "error" in row) for row in answer["variants"]]
    assert found[:3] == [
        ({"width": "10", "depth": "2"}, 51, False),
        ({"width": "10", "depth": "5"}, 20, False),
        ({"width": "bad", "depth": "2"}, None, True),
    ]
    second = answer["variants"][1]
    assert second["searched"] == "length" and second["forked_runs"] > len(second["trials"])
    assert "Largest length" in memfit("fit", *flags, "--", *command).stdout
    assert memfit(
        "fit", *CARD, "--search", "length", "--", *job, "{length}", 1, 100, "{batch}"
    ).stdout.startswith("Largest length: 10.")


@pytest.mark.slow
def test_the_number_of_ranks_can_vary(memfit):
    _, script = memfit.script("""
        import sys, torch
        torch.distributed.init_process_group("nccl")
        size = int(sys.argv[1]) << 28 >> torch.distributed.get_world_size()
        kept = torch.empty(size, dtype=torch.uint8, device=torch.distributed.get_rank())
    """)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "{ranks}"]
    answer = memfit.json("fit", *CARD, "--vary", "ranks=1,2,4", "--", *launcher, script, "{batch}")
    assert [(row["world_size"], row["batch_size"]) for row in answer["variants"]] == [
        (1, 8),
        (2, 16),
        (4, 64),
    ]


STUDY = notebook(
    "%load_ext autoreload\n%env NAME=set\n!echo hello\n"
    "import os, torch\nassert os.environ['NAME'] == 'set'\nSIZE = 1\n",
    "%%time\nkept = torch.zeros(SIZE, 25 << 20, device='cuda')\n",
    "\nmodel = torch.nn.Linear(8, 8).cuda()\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
    "for _ in range(5):\n    model(torch.ones(8).cuda()).sum().backward()\n    optimizer.step()\n",
)


def test_a_notebook_is_searched_and_its_findings_name_the_cell(memfit, tmp_path, on_path):
    (tmp_path / "study.ipynb").write_text(STUDY)
    assert (
        memfit.json("fit", *CARD, "--set", "study.ipynb:SIZE={batch}", "--", "study.ipynb")["batch_size"]
        == 10
    )
    (finding,) = memfit.json("explain", "--gpu", "t4", "--", "study.ipynb")["findings"]
    assert (finding["holder"], finding["file"], finding["line"]) == (
        "kept",
        f"{tmp_path}/study.ipynb, cell 2",
        2,
    )
    assert (tmp_path / "study.ipynb").read_text() == STUDY


@pytest.mark.parametrize(
    ("saved", "code", "words"),
    [
        (notebook("x = 1", "\n\n1 / 0"), 3, 'cell 2", line 3'),
        ("{", 2, "is not a notebook"),
        (None, 2, "cannot be read"),
    ],
)
def test_a_notebook_that_fails_says_where(memfit, tmp_path, on_path, saved, code, words):
    if saved:
        (tmp_path / "study.ipynb").write_text(saved)
    result = memfit("fit", *CARD, "--", "study.ipynb")
    assert result.returncode == code and words in result.stderr, result.stderr


def test_fit_from_python_gives_typed_objects_and_a_table(memfit, tmp_path):
    job = memfit.script(TAKE + "take(int(sys.argv[1]) * len(sys.argv[2]) * 50)")
    options = {"memory": GIB, "fraction": 1, "overhead": 0, "cwd": tmp_path}
    answer = package.fit([*job, "{batch}", "ab"], gpu="t4", **options)
    assert (answer.batch_size, answer.peak_allocated_bytes, answer.trials[0].fits) == (10, 1000 * MIB, True)
    assert answer.to_dict()["limited_by"] == answer.limited_by == "memory"

    table = package.fit([*job, "{batch}", "{word}"], gpu="t4", vary={"word": ["<b>", "x" * 30]}, **options)
    assert [(row.values["word"], row.batch_size) for row in table.variants] == [("<b>", 6), ("x" * 30, None)]
    assert "<td>&lt;b&gt;</td><td>6</td>" in table._repr_html_() and "short" in repr(table)
    with pytest.raises(package.FitError, match="IndexError") as failure:
        package.fit(job, gpu="t4", **options)
    assert failure.value.code == "job-failed"


def test_explain_from_python_takes_a_command_a_trace_or_a_log(tmp_path, on_path):
    (tmp_path / "study.ipynb").write_text(STUDY)
    report = package.explain("study.ipynb", gpu="t4", save="-a trace", cwd=tmp_path)
    assert [finding.holder for finding in report.findings] == ["kept"]
    assert report.devices[0].by_line[0].bytes == 100 * MIB and report.devices[0].fits
    assert "cuda:0" in repr(report) and "<td>total</td>" in report._repr_html_()
    assert package.explain("-a trace", cwd=tmp_path).findings == report.findings

    (tmp_path / "log").write_text(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity "
        "of 14.56 GiB of which 14.00 GiB is free."
    )
    assert package.explain(tmp_path / "log").out_of_memory.requested_bytes == 20 * GIB


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ("python a.py", {"advice": True}, "no argument 'advice'; did you mean .*'advise'"),
        ("python a.py", {"zzz": None}, "it takes advise, allocator"),
        ("python a.py", {"advise": "no"}, "True or False for advise, not 'no'"),
        ("python a.py", {"steps": True}, "a whole number for steps"),
        ("python a.py", {"max": [1, 2]}, "a whole number for max"),
        ("python a.py", {"memory": 7.5}, 'such as "8GiB" for memory'),
        ("python a.py", {"vary": 3}, "a dictionary for vary"),
        (print, {}, "wants a command"),
        (["python", None], {}, "wants a command"),
    ],
)
def test_a_wrong_argument_is_refused_in_pythons_terms(command, options, words):
    with pytest.raises(TypeError, match=words) as failure:
        package.fit(command, "t4", **options)
    assert isinstance(failure.value, package.FitError) and failure.value.code == "usage"


@pytest.mark.quick
@pytest.mark.parametrize("question", OPTIONS)
def test_python_has_every_flag_of_the_command(memfit, question):
    flags = set(re.findall(r"^ +(?:-\w, )?--([\w-]+)", memfit(question, "--help").stdout, re.MULTILINE))
    ours = {name.rstrip("_").replace("_", "-") for name in OPTIONS[question]}
    assert ours == flags - {"help", "json", "fail-on-findings"}


def test_a_notebook_that_only_sets_up_its_figures_needs_no_ipython(memfit, tmp_path, on_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['IPython'] = None")
    cells = ["%matplotlib inline\n%load_ext autoreload\n%autoreload 2", TAKE, "take(100); display(1)"]
    (tmp_path / "study.ipynb").write_text(notebook(*cells))
    answer = memfit.json("fit", *CARD, "--", "study.ipynb", env={"PYTHONPATH": str(tmp_path)})
    assert answer["peak_reserved_bytes"] == 100 * MIB


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "setting", "reading"),
    [
        (
            {"conf/main.yaml": "defaults:\n  - data: cifar\n", "conf/data/cifar.yaml": "size: 1\n"},
            "conf/main.yaml:data.size",
            "open('conf/data/cifar.yaml').read().split()[1]",
        ),
        (
            {"net/run.py": "_base_ = ['../base.py']\n", "base.py": "loader = dict(batch=dict(size=1))\n"},
            "net/run.py:loader.batch.size",
            "__import__('base').loader['batch']['size']",
        ),
    ],
)
def test_a_value_is_set_in_the_file_that_the_config_inherits(memfit, tmp_path, files, setting, reading):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    job = memfit.script(TAKE + f"take(int({reading}) * 100)")
    assert memfit.json("fit", *CARD, "--set", setting + "={batch}", "--", *job)["batch_size"] == 10
    assert {name: (tmp_path / name).read_text() for name in files} == files
