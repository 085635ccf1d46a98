"""`memfit fit` on small jobs whose answers follow from arithmetic."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from conftest import GIB, MEMFIT, MIB, caveat_codes, exact_card

# Each sample takes a segment of 10 MiB, so 1 GiB holds 102.
TEN_MIB_EACH = """
    import sys, torch
    batch = int(sys.argv[-1])
    kept = torch.empty(batch, 10 << 20, dtype=torch.uint8, device="cuda")
"""
CARD = exact_card("1GiB")


def tried(answer):
    return {trial["batch_size"]: trial["fits"] for trial in answer["trials"]}


@pytest.mark.quick
def test_the_answer_and_the_next_size_were_both_run(memfit):
    answer = memfit.json("fit", *CARD, "--", *memfit.script(TEN_MIB_EACH), "{batch}")
    assert (answer["fits"], answer["verdict"], answer["batch_size"]) == (True, "fits", 102)
    assert tried(answer) == {2: True, 4: True, 102: True, 103: False}
    assert answer["budget_bytes"] == GIB
    assert {answer[f"peak_{kind}_bytes"] for kind in ("requested", "allocated", "reserved")} == {1020 * MIB}
    seen = {"optimizer_steps": 0, "saw_evaluation": False, "completed": True, "whole_run": True}
    assert seen.items() <= answer["coverage"].items()
    assert answer["forked_runs"] == 4


def test_the_report_shows_the_budgets_arithmetic_and_progress(memfit, tmp_path):
    terminal, its_end = pty.openpty()
    card = ["--gpu", "t4", "--memory", "2GiB", "--fraction", "0.5", "--overhead", "24MiB"]
    command = [MEMFIT, "fit", *card, "--multiple-of", "8", "--", *memfit.script(TEN_MIB_EACH), "{batch}"]
    job = subprocess.Popen(
        command,
        cwd=tmp_path,
        env={**os.environ, "TERM": "xterm"},
        stdout=subprocess.PIPE,
        stderr=its_end,
        text=True,
    )
    os.close(its_end)
    shown = b""
    with pytest.raises(OSError):
        while True:
            shown += os.read(terminal, 4096)
    report = job.communicate()[0]
    assert report.startswith("Largest batch: 96. At 104 the job runs out of memory")
    assert "1000.0 MiB = 2.00 GiB memory × 0.5 − 24.0 MiB overhead" in report  # noqa: RUF001
    assert b"trying 8" in shown


def test_a_round_size_that_fails_below_one_that_fits_bounds_the_answer(memfit):
    job = """
        import sys, torch
        batch = int(sys.argv[-1])
        each = 15 if batch <= 682 or batch == 768 else 11
        kept = torch.empty(batch, each << 20, dtype=torch.uint8, device="cuda")
    """
    answer = memfit.json("fit", *exact_card("10GiB"), "--", *memfit.script(job), "{batch}")
    assert 760 <= answer["batch_size"] < 768 and not tried(answer)[768]
    assert any(fits and size > 768 for size, fits in tried(answer).items())


def test_max_ends_the_search_of_a_module(memfit):
    memfit.script(TEN_MIB_EACH)
    answer = memfit.json(
        "fit", *CARD, "--min", "5", "--max", "50", "--", sys.executable, "-m", "job", "{batch}"
    )
    assert (answer["batch_size"], answer["limited_by"], min(tried(answer))) == (50, "max", 5)
    assert "max-reached" in caveat_codes(answer) and answer["forked_runs"] > 0


def test_a_shell_wrapper_may_compute_with_the_size(memfit):
    memfit.script(TEN_MIB_EACH)
    wrapper = f"{sys.executable} job.py $(($1 * 2)); echo done"
    answer = memfit.json("fit", *CARD, "--", "sh", "-c", wrapper, "sh", "{batch}")
    assert (answer["batch_size"], answer["forked_runs"]) == (51, 0)


def test_a_size_may_be_an_images_side(memfit):
    job = memfit.script("""
        import sys, torch
        side = int(sys.argv[1])
        image = torch.empty(64, side, side, device="cuda")
        assert side >= 7, "smaller than the kernel"
    """)
    answer = memfit.json("fit", *CARD, "--", *job, "{batch}")
    assert answer["batch_size"] == 2048 and len(answer["trials"]) == 4


@pytest.mark.parametrize(
    ("rule", "batch", "words"),
    [
        ("batch >= 8", 102, "sizes from 3 up"),
        ("batch % 8 == 0", 96, "multiples of 8"),
        ("batch % 3 == 0", 102, "multiples of 3"),
    ],
)
def test_sizes_that_the_job_refuses_are_got_round(memfit, rule, batch, words):
    job = memfit.script(TEN_MIB_EACH.replace("    kept", f"    assert {rule}, 'not that size'\n    kept"))
    answer = memfit.json("fit", *CARD, "--", *job, "{batch}")
    (note,) = [it["message"] for it in answer["caveats"] if it["code"] == "sizes-refused"]
    assert answer["batch_size"] == batch and "not that size" in note and words in note


def test_a_job_that_no_size_could_mend_is_run_once(memfit):
    job = memfit.script("print('it runs'); open('missing.csv')")
    result = memfit("fit", "--verbose", *CARD, "--", *job, "{batch}")
    assert result.returncode == 3 and result.stderr.count("it runs\n") == 1


def test_a_library_that_starts_cuda_as_it_loads_is_left_to_each_trial(memfit, tmp_path):
    (libraries := tmp_path / "site-packages").mkdir()
    (libraries / "slow_to_load.py").write_text("print('it loads')\n")
    (libraries / "eager.py").write_text("import slow_to_load, torch\ntorch.cuda.get_device_capability()\n")
    (libraries / "dependent.py").write_text("import eager\n")
    job = memfit.script("\n    import eager, dependent" + TEN_MIB_EACH)
    result = memfit(
        "fit", "--json", "--verbose", *CARD, "--", *job, "{batch}", env={"PYTHONPATH": str(libraries)}
    )
    answer = json.loads(result.stdout)
    assert (answer["batch_size"], answer["forked_runs"], result.stderr.count("it loads")) == (102, 4, 2)


def test_when_nothing_fits_it_gives_the_shortfall(memfit):
    answer = memfit.json("fit", *CARD, "--min", "200", "--", *memfit.script(TEN_MIB_EACH), "{batch}", code=1)
    assert (answer["fits"], answer["verdict"], answer["batch_size"]) == (False, "too-large", None)
    assert (answer["peak_allocated_bytes"], answer["shortfall_bytes"]) == (2000 * MIB, 976 * MIB)


def test_the_report_on_a_job_that_does_not_fit_says_where_the_memory_goes(memfit):
    result = memfit("fit", *CARD, "--", *memfit.script(TEN_MIB_EACH), "200")
    assert result.returncode == 1 and "about 976.0 MiB short" in result.stdout and "job.py:4" in result.stdout


def test_a_job_that_fits_gets_its_smallest_limit_and_a_count_of_copies(memfit):
    job = memfit.script("""
        import torch
        for mib in (300, 400):
            torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    """)
    answer = memfit.json("fit", "--gpu", "t4", "--memory", "4GiB", "--overhead", "100MiB", "--", *job)
    assert answer["peak_reserved_bytes"] == 700 * MIB
    # It runs in 500 MiB, which is nine tenths of its limit.
    assert (answer["smallest_limit_bytes"], answer["copies"]) == (556 * MIB, 7)


def test_a_job_in_the_margin_is_tight(memfit):
    card = ["--gpu", "t4", "--memory", "1GiB", "--overhead", "0"]
    answer = memfit.json("fit", *card, "--", *memfit.script(TEN_MIB_EACH), "100", code=1)
    assert (answer["fits"], answer["verdict"], answer["budget_bytes"]) == (False, "tight", int(GIB * 0.9))


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "backend:cudaMallocAsync"])
def test_a_caught_out_of_memory_error_does_not_count_as_fitting(memfit, allocator):
    job = memfit.script("""
        import torch
        try:
            torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
        except BaseException:
            torch.empty(1, device="cuda")
    """)
    answer = memfit.json("fit", *CARD, "--", *job, code=1, env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert answer["verdict"] == "too-large"


def test_a_script_that_ignores_the_size_is_told_so(memfit):
    result = memfit("fit", *CARD, "--", *memfit.script(TEN_MIB_EACH), "{batch}", "3")
    assert result.returncode == 2 and "seems to ignore {batch}" in result.stderr


@pytest.mark.quick
def test_a_failing_job_shows_its_own_traceback(memfit):
    job = memfit.script("""
        import torch
        torch.nn.Linear(3, 3).cuda()(torch.empty(2, 5, device="cuda"))
    """)
    result = memfit("fit", *CARD, "--", *job)
    assert result.returncode == 3
    assert 'job.py", line 3' in result.stderr and "shapes cannot be multiplied" in result.stderr
    assert "events.py" not in result.stderr


def test_each_trial_sees_untouched_files_and_the_scripts_own_variables(memfit, tmp_path):
    (tmp_path / "state.txt").write_text("fresh")
    job = memfit.script("""
        import os, sys
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        import torch
        assert open("state.txt").read() == "fresh"
        os.mkdir("out")
        open("state.txt", "w").write("junk")
        kept = torch.empty(int(sys.argv[1]), 10 << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_snapshot()[0]["is_expandable"]
    """)
    answer = memfit.json("fit", *CARD, "--", *job, "{batch}")
    assert answer["batch_size"] == 102 and answer["forked_runs"] > 0
    assert sorted(os.listdir(tmp_path)) == ["job.py", "state.txt"]


def test_a_script_that_forking_would_change_starts_cold(memfit, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text("import torch\nWIDTH = getattr(torch, 'width', 1)\n")
    job = memfit.script("""
        import sys, torch
        torch.width = 10 << 20
        import library
        kept = torch.empty(int(sys.argv[1]), library.WIDTH, dtype=torch.uint8, device="cuda")
    """)
    answer = memfit.json(
        "fit", *CARD, "--", *job, "{batch}", env={"PYTHONPATH": str(tmp_path / "site-packages")}
    )
    assert (answer["batch_size"], answer["forked_runs"]) == (102, 1)


@pytest.mark.quick
def test_a_timeout_is_no_answer(memfit):
    answer = memfit.json("fit", *CARD, "--timeout", "0.3", "--", "sleep", "600", code=4)
    assert answer["error"]["code"] == "timeout"


def test_a_timeout_says_how_far_the_search_got(memfit):
    job = memfit.script(
        """
        import ctypes, sys, time
        ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 20))
        time.sleep(600 if int(sys.argv[1]) > 2 else 0)
        """
    )
    answer = memfit.json("fit", *CARD, "--timeout", "8", "--", *job, "{batch}", code=4)
    assert "A batch of 2 had fitted, and 4 was next" in answer["error"]["message"]


def test_an_interrupted_search_leaves_nothing(memfit, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    command = [MEMFIT, "fit", *CARD, "--", *memfit.script("import time; time.sleep(600)"), "{batch}"]
    search = subprocess.Popen(command, cwd=memfit.folder, env={**os.environ, "TMPDIR": str(scratch)})
    # Unlike a glob, a walk passes over folders that the search removes meanwhile.
    while not any("run-2" in folders for _, folders, _ in os.walk(scratch)):
        with pytest.raises(subprocess.TimeoutExpired):
            search.wait(0.05)
    search.send_signal(signal.SIGINT)
    assert search.wait(60) == -signal.SIGINT
    assert list(scratch.iterdir()) == []


def test_the_local_card_is_read_and_the_answer_confirmed_on_it(memfit):
    # The outer dry run's null GPU plays the local card.
    inner = [MEMFIT, "fit", "--confirm", "--fraction", "1", "--overhead", "0", "--unprotected", "--"]
    outer = ["dry-run", "--gpu", "l4", "--memory", "2GiB", "--overhead", "1GiB", "--"]
    result = memfit(*outer, *inner, *memfit.script(TEN_MIB_EACH), "{batch}")
    assert result.returncode == 0, result.stderr
    assert "Largest batch: 102." in result.stdout and "1.00 GiB free" in result.stdout
    assert "on this card: 1020.0 MiB allocated" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "batch"),
    [(["--model", "resnet50"], 94), (["--model", "gpt2", "--size", "512", "--precision", "autocast"], 8)],
)
@pytest.mark.slow
def test_reference_models(memfit, shared, arguments, batch):
    job = [sys.executable, shared / "jobs/models.py", *arguments, "--batch-size", "{batch}"]
    answer = memfit.json("fit", *exact_card("8GiB"), "--", *job)
    assert answer["batch_size"] == batch and len(answer["trials"]) <= 6
