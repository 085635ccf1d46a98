"""What the user who waits is shown, what is left when the wait is ended, and trials side by side."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest
from conftest import MEMFIT, MIB, caveat_codes, exact_card, slow

CARD = [*exact_card("1GiB"), "--timeout", "120"]
# A sample takes 10 MiB, so 100 fit. Late in its run, the loop dawdles if a second argument says so.
TRAINS = """
    import sys, threading, torch
    batch, dawdles = int(sys.argv[1]), "dawdles" in sys.argv
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    kept = torch.empty(batch, 10 << 20, dtype=torch.uint8, device="cuda")
    for step in range(8000):
        model(torch.randn(batch, 8, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if dawdles and step >= 6000:
            threading.Event().wait(0.1)
"""


def ended_by_a_signal(memfit, *arguments, after="so far", number=signal.SIGTERM):
    """What memfit prints if it gets the signal once it has shown `after`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([MEMFIT, *arguments], cwd=memfit.folder, **pipes) as command:
        shown = next(line for line in command.stderr if after in line)
        command.send_signal(number)
        report = command.stdout.read()
        assert "interrupted by signal" in command.stderr.read()
    assert command.returncode == -number
    return shown, report


def test_a_terminal_gets_the_answer_so_far_and_then_a_bar_with_the_step_and_the_time_left(memfit):
    terminal, its_end = pty.openpty()
    command = [MEMFIT, "fit", *CARD, "--", *memfit.script(TRAINS), "{batch}", "dawdles"]
    environment, shown = {**os.environ, "TERM": "xterm"}, ""
    with subprocess.Popen(
        command, cwd=memfit.folder, env=environment, stdout=subprocess.PIPE, stderr=its_end
    ) as fit:
        os.close(its_end)
        while not re.search(r"so far.*\d+% the whole run, step [\d,]+ of [\d,]+, .* left", shown, re.S):
            shown += os.read(terminal, 4096).decode(errors="replace")
        fit.send_signal(signal.SIGINT)
        report = fit.stdout.read().decode()
    size = int(re.search(r"so far: the largest batch is (\d+), which peaks at", shown)[1])
    assert 95 <= size <= 102 and report.startswith(
        f"Largest batch so far: {size}. At {size + 1} the job runs out"
    )
    assert re.search(r"Provisional: memfit saw only [\d,]+ of 8,000 steps; memfit was stopped", report)
    assert "  Peak " in report


def test_a_job_with_no_size_to_search_for_has_its_peak_so_far(memfit):
    job = [*memfit.script(TRAINS), "50", "dawdles"]
    shown, report = ended_by_a_signal(memfit, "fit", "--json", *CARD, "--", *job)
    answer = json.loads(report)
    assert "the job fits, and peaks at 5" in shown and answer["error"]["code"] == "interrupted"
    assert answer["provisional"] and 500 * MIB <= answer["peak_allocated_bytes"] < 550 * MIB
    assert "cut-short" in caveat_codes(answer) and not answer["coverage"]["whole_run"]


def test_explain_reports_what_it_has_recorded(memfit):
    job = [*memfit.script(TRAINS), "50", "dawdles"]
    _, report = ended_by_a_signal(memfit, "explain", "--html", "page.html", *CARD[:2], "--", *job)
    assert "memfit was stopped" in report.splitlines()[0] and "job.py:6" in report
    assert (memfit.folder / "page.html").exists()


def test_a_table_keeps_the_rows_that_it_has(memfit):
    flags = ["--json", *CARD, "--vary", "how=hurries,dawdles,hurries too"]
    job = [*memfit.script(TRAINS), "50", "{how}"]
    answer = json.loads(ended_by_a_signal(memfit, "fit", *flags, "--", *job, after="dawdles: so far")[1])
    assert [(row["values"]["how"], row["provisional"]) for row in answer["variants"]] == [
        ("hurries", False),
        ("dawdles", True),
    ]
    assert answer["provisional"] and answer["error"]["code"] == "interrupted"


def test_advice_neither_delays_nor_loses_the_answer(memfit):
    job = [*memfit.script(TRAINS.replace("8000", "20")), "{batch}"]
    shown, report = ended_by_a_signal(
        memfit, "fit", "--advise", *CARD, "--", *job, after="so far: Largest batch"
    )
    assert report.splitlines()[0] in shown and "rovisional" not in report


def test_a_job_that_hangs_between_its_steps_is_summed_up_too(memfit):
    job = memfit.script(TRAINS.replace("step >= 6000", "step >= 9").replace("0.1)", "600)"))
    answer = json.loads(ended_by_a_signal(memfit, "fit", "--json", *CARD, "--", *job, "50", "dawdles")[1])
    assert answer["peak_allocated_bytes"] >= 500 * MIB and answer["error"]["line"] in range(8, 13)


def test_a_job_that_fits_runs_once_although_its_copies_are_counted(memfit):
    job = memfit.script("""
        import torch
        print("it runs")
        keep = [torch.empty(size << 20, dtype=torch.uint8, device="cuda") for size in (300, 500)]
        del keep[0]
        keep.append(torch.empty(700 << 20, dtype=torch.uint8, device="cuda"))
    """)
    result = memfit("fit", "--json", "--verbose", *exact_card("4GiB"), "--", *job)
    answer = json.loads(result.stdout)
    assert result.stderr.count("it runs") == 1
    assert (answer["smallest_limit_bytes"], answer["copies"]) == (1200 * MIB, 3)


@pytest.mark.parametrize("table", [(), *slow(("--gpu", "t4,l4"), ("--advise",))])
def test_the_answer_does_not_depend_on_how_many_trials_run_at_once(memfit, table):
    def without_times(value):
        if isinstance(value, dict):
            timed = ("seconds", "forked_runs", "message")
            return {
                key: without_times(it) for key, it in value.items() if key not in timed and "host" not in key
            }
        return list(map(without_times, value)) if isinstance(value, list) else value

    job = [*memfit.script(TRAINS.replace("8000", "200")), "{batch}"]
    card = CARD[2:] if "--gpu" in table else CARD
    one, three = (memfit.json("fit", *card, *table, "--jobs", jobs, "--", *job) for jobs in (1, 3))
    assert without_times(one) == without_times(three)


def test_variants_run_at_the_same_time_each_on_its_own_card_and_files(memfit):
    # The runs' folders lie side by side, and are all that they share.
    job = memfit.script("""
        import glob, os, sys, threading, torch
        os.mkdir("out")
        kept = torch.empty(900 << 20, dtype=torch.uint8, device="cuda")
        marks = os.path.join(os.environ["MEMFIT_PROBE"], os.pardir, "here-")
        open(marks + sys.argv[1], "w").close()
        while len(glob.glob(marks + "*")) < 2:
            threading.Event().wait(0.05)
    """)
    flags = [*CARD, "--jobs", 2, "--vary", "name=a,b"]
    answer = memfit.json("fit", *flags, "--", *job, "{name}", env={"MEMFIT_NO_FORK": "1"})
    assert [row["fits"] for row in answer["variants"]] == [True, True]
