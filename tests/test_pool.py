"""The pool inside PyTorch: `memfit.install`, `run`, `fit --device cpu` and `--allocator memfit`."""

import json
import os
import subprocess
import sys

import pytest
from conftest import JOBS, MIB, caveat_codes, exact_card

SMALL_CARD = ["--gpu", "t4", "--memory", "1GiB", "--overhead", "0"]
# Two tensors of 1 MiB a sample, made by a job that hides its errors.
ROWS_JOB = """
    import sys, torch
    try:
        rows = torch.empty(int(sys.argv[1]), 1 << 18, device=sys.argv[2])
        rows = torch.empty_like(rows)
    except torch.OutOfMemoryError:
        pass
    open("checkpoint", "w").write("junk")
"""


def run(memfit, *arguments, code=0, **options):
    result = memfit("run", "--report", "report.json", *arguments, **options)
    assert result.returncode == code, result.stdout + result.stderr
    return result, json.loads((memfit.folder / "report.json").read_text())


def test_install(python, tmp_path):
    import memfit

    find_torch = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    torch_folder = subprocess.check_output([python, "-c", find_torch], text=True).strip()
    extension = tmp_path / "extension.so"
    build = ["cc", "-shared", "-fPIC", JOBS / "pool_extension.c", f"-L{torch_folder}/lib", "-lc10"]
    subprocess.run([*build, "-o", extension], check=True)
    (tmp_path / "memfit").symlink_to(memfit.__path__[0])
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([python, JOBS / "pool_host.py", extension], env=environment, timeout=600)
    results = json.loads(output)
    assert len(results) == 9
    assert not any(results.values()), "\n".join(filter(None, results.values()))


@pytest.mark.quick
def test_what_lives_to_the_end_is_no_leak(memfit):
    result, report = run(memfit, "--fail-on-leak", "--", sys.executable, JOBS / "pool_leaks.py")
    host = report["host"]
    assert (host["leaks"], host["processes"], host["limit_bytes"]) == ([], 1, None)
    assert result.stderr.count("Host tensors") == 1
    live = {(group["label"], group["holder"]): group["bytes"] for group in host["labels"]}
    weights = 4 * (257 * 512 + 513 * 1024)
    assert live["parameters", "model"] == live["gradients", "model"] == weights
    assert live["optimizer state", "optimizer"] == 2 * weights + 4 * 4
    assert 4 * weights < host["live_at_exit_bytes"] <= host["peak_live_bytes"] <= host["peak_held_bytes"]
    assert "outside-pool" in caveat_codes(report)


def test_leaks_are_named_and_fail_the_run(memfit, python):
    job = JOBS / "pool_leaks.py"
    result, report = run(memfit, "--fail-on-leak", "--", python, job, "leak", code=1)
    growth, lost = report["host"]["leaks"]
    line = job.read_text().splitlines().index("    output = model(batch)") + 1
    assert growth == {
        "kind": "growth",
        "label": f"forward of Sequential.2 at pool_leaks.py:{line}",
        "holder": "history",
        "bytes": 24 * 64 * 1024 * 4,
        "blocks": 24,
    }
    assert (lost["kind"], lost["bytes"], lost["holder"]) == ("never-freed", 3 * MIB, None)
    assert "held by `history`" in result.stderr


@pytest.mark.parametrize("options", [[], ["-I"]], ids=["probe", "isolated"])
def test_host_limit_holds_and_a_killed_job_is_accounted_for(memfit, options):
    python, script = memfit.script(
        """
        import os, sys, torch
        if not sys.flags.isolated:
            import memfit
            memfit.install(host_limit="1GiB")
        kept = []
        try:
            while True:
                kept.append(torch.empty(10 << 20, dtype=torch.uint8))
        except torch.OutOfMemoryError:
            print(len(kept), torch.ones(1000).sum().item(), flush=True)
        os.kill(os.getpid(), 9)
        """
    )
    result, report = run(memfit, "--host-limit", "64MiB", "--", python, *options, script, code=-9)
    assert result.stdout == "6 1000.0\n"
    host = report["host"]
    assert (host["limit_bytes"], host["refusals"], host["live_at_exit_bytes"]) == (64 * MIB, 1, 60 * MIB)
    assert host["peak_held_bytes"] <= 64 * MIB
    assert "leaks-not-checked" in caveat_codes(report)


def test_limit_that_cannot_be_kept_is_refused(memfit):
    (memfit.folder / "torch.py").write_text("_C = None")
    job = memfit.script("import torch; print('ran')")
    refused = memfit("run", "--host-limit", "1GiB", "--", *job)
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "could not attach" in refused.stderr
    result, report = run(memfit, "--", *job)
    assert result.stdout == "ran\n" and "pool-not-attached" in caveat_codes(report)


def test_job_without_pytorch_runs(memfit):
    result, report = run(memfit, "--host-limit", "1GiB", "--", sys.executable, "-c", "print('ran')")
    assert result.stdout == "ran\n" and report["host"]["peak_live_bytes"] == 0
    assert "no-pytorch" in caveat_codes(report)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--host-limit", "1KiB", "--", "true"], "at least 2"),
        (["run", "--fail-on-leak", "--", "python", "-I", "job.py"], "-I option"),
        (["fit", "--device", "cpu", "--gpu", "t4", "--", "true"], "describe a card"),
        (["fit", "--device", "cpu", "--allocator", "memfit", "--", "true"], "is for CUDA"),
        (["fit", "--device", "cpu", "--memory", "100000GiB", "--", "true"], "lower --memory"),
        (["fit", "--device", "cpu", "--memory", "64MiB", "--", "true"], "no PyTorch process"),
    ],
)
def test_bad_usage(memfit, arguments, words):
    result = memfit(*arguments)
    assert result.returncode == 2 and words in result.stderr, result.stderr


def test_fit_on_the_cpu(memfit):
    flags = ["--device", "cpu", "--memory", "200MiB", "--fraction", "1"]
    answer = memfit.json("fit", *flags, "--", *memfit.script(ROWS_JOB), "{batch}", "cpu")
    assert (answer["gpu"], answer["batch_size"], answer["peak_requested_bytes"]) == ("cpu", 100, 200 * MIB)
    assert len(answer["trials"]) <= 4 and "outside-pool" in caveat_codes(answer)
    assert not (memfit.folder / "checkpoint").exists()


def test_fit_under_the_cuda_pool(memfit):
    flags = [*exact_card("1GiB"), "--allocator", "memfit"]
    answer = memfit.json("fit", *flags, "--", *memfit.script(ROWS_JOB), "{batch}", "cuda")
    assert (answer["batch_size"], answer["peak_reserved_bytes"]) == (512, 1024 * MIB)
    assert len(answer["trials"]) <= 4 and "allocator-untested" in caveat_codes(answer)


def test_cuda_pool_in_a_run_inside_a_dry_run(memfit, python):
    inner = [sys.executable, "-m", "memfit", "run", "--allocator", "memfit", "--fail-on-leak", "--"]
    result = memfit("dry-run", *SMALL_CARD, "--", *inner, python, JOBS / "pool_cuda.py")
    assert (result.returncode, result.stdout) == (0, "all held\n"), result.stderr
    assert "untested on a real card" in result.stderr
    assert "Tensors on cuda:0" in result.stderr and "peak 980.0 MiB allocated" in result.stderr


def test_a_large_card_has_large_pages(memfit):
    job = memfit.script(
        "import torch; kept = torch.ones(1).cuda(); print(torch.cuda.memory_reserved() >> 20)"
    )
    assert memfit("dry-run", "--allocator", "memfit", "--gpu", "h100", "--", *job).stdout == "8\n"
