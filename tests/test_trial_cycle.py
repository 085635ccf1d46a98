"""A short trial sees a job's whole cycle, and says what it missed. Most of these jobs never end."""

import sys

import pytest
from conftest import JOBS, MIB, caveat_codes, exact_card

FIVE_STEPS = ["--steps", "5"]
LOW_BOUND = ["--effort", "0.01"]


def fit(memfit, loop, *arguments, flags=LOW_BOUND):
    job = [sys.executable, JOBS / "loops.py", loop, *arguments]
    return memfit.json("fit", *exact_card("1GiB"), "--timeout", "5m", *flags, "--", *job)


def seen(answer):
    return {key: answer["coverage"][key] for key in ("optimizer_steps", "saw_evaluation", "completed")}


def test_it_sees_steps_evaluation_and_the_next_epoch(memfit):
    answer = fit(memfit, "epochs", flags=FIVE_STEPS)
    assert seen(answer) == {"optimizer_steps": 7, "saw_evaluation": True, "completed": False}
    assert not caveat_codes(answer) & {"no-evaluation", "shapes-varied", "memory-grows"}


def test_accumulation_still_gives_several_steps(memfit):
    answer = fit(memfit, "epochs", "--accumulate", "32", flags=FIVE_STEPS)
    assert seen(answer) == {"optimizer_steps": 5, "saw_evaluation": True, "completed": False}


def test_evaluation_can_set_the_answer(memfit):
    answer = fit(memfit, "epochs", "--eval-batch-factor", "10", "--batch-size", "{batch}")
    assert 15 <= answer["batch_size"] <= 25
    assert {trial["failed_in"] for trial in answer["trials"] if not trial["fits"]} == {"evaluation"}


@pytest.mark.slow
def test_a_late_evaluation_is_waited_for_unless_steps_are_given(memfit):
    answer = fit(memfit, "evaluates_every_20_steps")
    assert answer["coverage"]["saw_evaluation"] and answer["peak_allocated_bytes"] > 320 * MIB
    answer = fit(memfit, "evaluates_every_20_steps", flags=["--steps", "3"])
    assert seen(answer) == {"optimizer_steps": 3, "saw_evaluation": False, "completed": False}
    (message,) = [caveat["message"] for caveat in answer["caveats"] if caveat["code"] == "no-evaluation"]
    assert "--steps all" in message


@pytest.mark.slow
def test_a_script_that_needs_whole_passes_gets_them(memfit):
    answer = fit(memfit, "scores_every_sample")
    assert answer["coverage"]["saw_evaluation"] and "loaders-not-cut" in caveat_codes(answer)


def test_the_data_set_ends_the_search(memfit):
    answer = fit(memfit, "epochs", "--samples", "30", "--batch-size", "{batch}")
    assert (answer["batch_size"], answer["limited_by"]) == (30, "data")


def test_varying_shapes_are_a_caveat(memfit):
    assert "shapes-varied" in caveat_codes(fit(memfit, "varying_lengths", flags=["--steps", "4"]))


def test_inference_is_cut_short_and_growth_is_a_caveat(memfit):
    answer = fit(memfit, "keeps_outputs", flags=FIVE_STEPS)
    assert seen(answer) == {"optimizer_steps": 0, "saw_evaluation": True, "completed": False}
    assert "memory-grows" in caveat_codes(answer)
    answer = fit(memfit, "keeps_outputs", "--samples", "800", flags=["--steps", "all"])
    assert answer["coverage"]["completed"] and answer["peak_allocated_bytes"] > 200 * MIB


@pytest.mark.parametrize(("flags", "code"), [(FIVE_STEPS, "stopped-early"), (LOW_BOUND, "run-unseen")])
def test_an_endless_inference_loop_is_stopped(memfit, flags, code):
    answer = fit(memfit, "serves", "--batch-size", "{batch}", flags=flags)
    assert 240 <= answer["batch_size"] <= 255 and code in caveat_codes(answer)


def test_an_endless_loop_that_piles_up_results_is_stopped_with_its_rate(memfit):
    answer = fit(memfit, "serves_and_keeps")
    (message,) = [caveat["message"] for caveat in answer["caveats"] if caveat["code"] == "memory-grows"]
    assert "64.0 KiB with each call" in message and not answer["coverage"]["completed"]


@pytest.mark.slow
def test_a_slow_decoder_runs_to_its_end(memfit):
    answer = fit(memfit, "decodes", "--batch-size", "{batch}", flags=["--max", "1"])
    assert answer["coverage"]["completed"] and answer["peak_allocated_bytes"] > 300 * MIB


def test_endless_sampling_between_epochs_is_stopped(memfit):
    assert {"run-unseen", "no-evaluation"} <= caveat_codes(fit(memfit, "samples_without_end"))


@pytest.mark.parametrize("sampler", ["BatchSampler(RandomSampler(data), size, True)", "chunks"])
def test_the_data_set_ends_the_search_behind_a_batch_sampler(memfit, sampler):
    job = memfit.script(f"""
        import sys, torch
        from torch.utils.data import BatchSampler, DataLoader, RandomSampler
        size, data = int(sys.argv[1]), torch.zeros(100, 64)
        chunks = [chunk.tolist() for chunk in torch.arange(100).split(size)]
        model = torch.nn.Linear(64, 4096).cuda()
        for batch in DataLoader(data, batch_sampler={sampler}):
            model(batch.cuda()).mean().backward()
    """)
    answer = memfit.json("fit", *exact_card("1GiB"), "--", *job, "{batch}")
    assert (answer["batch_size"], answer["limited_by"]) == (100, "data")


@pytest.mark.parametrize("command", ["fit", "explain"])
def test_a_jobs_own_resets_do_not_erase_the_peak(memfit, command):
    job = memfit.script("""
        import torch
        torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        for module in (torch.accelerator, torch.cuda):
            module.reset_peak_memory_stats()
            module.reset_accumulated_memory_stats()
            torch.ones(1 << 20, dtype=torch.uint8, device="cuda")
            assert module.max_memory_allocated() == 1 << 20
    """)
    answer = memfit.json(command, "--gpu", "t4", "--", *job)
    peaks = answer["devices"][0] if command == "explain" else answer
    assert peaks["peak_allocated_bytes"] == peaks["peak_reserved_bytes"] == 512 * MIB


SWALLOWS = """
    import torch
    model = torch.nn.Linear(4, 10).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch):
        try:
            {}
            model(batch.cuda()).sum().backward()
            {}
            optimizer.step()
        except Exception:
            pass

    for batch in torch.utils.data.DataLoader(torch.zeros(400, 4), 4):
        step(batch)
"""


@pytest.mark.parametrize(
    ("before", "after", "error"),
    [
        ("batch.images", "", "AttributeError: 'Tensor' object has no attribute 'images'"),
        ("model(batch.cuda()[:, :2])", "", "mat1 and mat2 shapes cannot be multiplied"),
        ("", "{}['loss']", "KeyError: 'loss'"),
    ],
    ids=["data", "model", "after-backward"],
)
def test_a_job_that_swallows_an_exception_on_every_batch_gets_no_answer(memfit, before, after, error):
    answer = memfit.json("fit", "--gpu", "t4", "--", *memfit.script(SWALLOWS.format(before, after)), code=3)
    assert answer["error"]["code"] == "job-swallows-errors" and error in answer["error"]["message"]


def test_a_job_that_catches_exceptions_and_trains_gets_its_answer(memfit):
    job = SWALLOWS.format("step.calls = getattr(step, 'calls', 0) + 1", "if step.calls % 8: {}['not yet']")
    answer = memfit.json("fit", "--gpu", "t4", "--", *memfit.script(job))
    assert answer["fits"] and "swallowed-exception" not in caveat_codes(answer)


def test_an_exception_that_is_turned_into_another_is_not_swallowed(memfit):
    job = memfit.script("""
        import torch
        class Options(dict):
            def __getattr__(self, name):
                try:
                    return self[name]
                except KeyError:
                    raise AttributeError(name)
        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(9):
            model(torch.ones(8).cuda()), hasattr(Options(), "missing")
    """)
    assert "swallowed-exception" not in caveat_codes(memfit.json("fit", "--gpu", "t4", "--", *job))
