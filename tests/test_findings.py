"""What `memfit explain` finds in a running job, and what it leaves alone."""

import sys

import pytest
from conftest import JOBS, MIB, exact_card

PEAKS = ("peak_requested_bytes", "peak_allocated_bytes", "peak_reserved_bytes")


def explain(memfit, job, *arguments, flags=("--gpu", "rtx-4090")):
    return memfit.json("explain", *flags, "--", sys.executable, job, *arguments)


def line_of(job, text):
    return next(number for number, line in enumerate(job.read_text().splitlines(), 1) if text in line)


@pytest.mark.quick
def test_each_kind_of_mistake_behind_each_kind_of_holder(memfit):
    job = JOBS / "findings_mistakes.py"
    answer = explain(memfit, job, flags=("--gpu", "rtx-4090", "--steps", "all"))
    found = {finding["holder"]: finding for finding in answer["findings"]}
    unused = {
        'checkpoint["model"]': 16,
        "ballast": 15,
        "trainer.cache[3]": 12,
        "slotted.table": 11,
        "lookup (captured by <lambda>)": 13,
        "last_error": 17,
        'resumed["weights"][0]': 14,
    }
    growing = {
        'seen["gelu"] (captured by keep)': 4 * MIB,
        "errors": 3 * MIB,
        "Result (in a reference cycle)": 2 * MIB,
        "trainer.joined": 2 * MIB,
        "trainer.history": 4,
    }
    assert {holder: finding["kind"] for holder, finding in found.items()} == {
        **dict.fromkeys([*unused, 'on_cpu["model"]["weight"]'], "unused-tensors"),
        **dict.fromkeys(growing, "growth"),
        **dict.fromkeys(["corner", "first_tokens"], "pinned-by-view"),
        None: "unused-graph",
    }
    assert len(found) == len(answer["findings"])
    for holder, mebibytes in unused.items():
        assert found[holder]["bytes"] == found[holder]["peak_saving_bytes"] == mebibytes * MIB, holder
    for holder, rate in growing.items():
        assert found[holder]["growth_bytes_per_step"] == rate, holder
    assert found["corner"]["peak_saving_bytes"] == 16 * MIB - 8 * 4

    marked = {"checkpoint": 'checkpoint["model"]', "graph": None, "Result": "Result (in a reference cycle)"}
    marked |= {"history": "trainer.history", "joined": "trainer.joined"}
    marked |= {name: name for name in ("ballast", "corner", "first_tokens")}
    for mark, holder in marked.items():
        assert (found[holder]["file"], found[holder]["line"]) == (str(job), line_of(job, f"# made: {mark}"))


def test_a_healthy_job_has_no_finding_and_allocates_as_it_does_unwatched(memfit):
    job = JOBS / "findings_healthy.py"
    answer = explain(memfit, job, flags=("--gpu", "rtx-4090", "--steps", "all"))
    assert answer["findings"] == []
    (device,) = answer["devices"]
    unwatched = memfit("dry-run", "--gpu", "rtx-4090", "--", sys.executable, job)
    assert unwatched.stdout.split()[1:] == [str(device[peak]) for peak in PEAKS]
    assert device["replay"]["exact"]

    def linear(inputs, outputs):
        return (inputs + 1) * outputs

    trained = linear(512, 2048) + 2 * 2048 + linear(2048, 512) + 2 * linear(512, 3 * 512)
    weights = trained + linear(512, 512) + linear(2048, 2048)
    assert device["categories"]["parameters"] == 2 * 4 * weights  # With the moving average's.
    assert device["categories"]["optimizer"] == 2 * 4 * trained
    assert sum(device["categories"].values()) == device["peak_requested_bytes"]


@pytest.mark.parametrize("job", ["hf_trainer.py", "lightning_job.py"])
def test_a_healthy_trainer_has_no_finding(memfit, job):
    answer = explain(memfit, JOBS / job)
    assert answer["findings"] == []
    assert answer["coverage"]["saw_evaluation"]
    categories = answer["devices"][0]["categories"]
    assert categories["optimizer"] == pytest.approx(2 * categories["parameters"], rel=0.01)
    assert categories["activations"] > categories["other"]


def test_a_real_run_on_the_cpu(memfit):
    answer = explain(memfit, JOBS / "findings_recurrent.py", "cpu", flags=("--device", "cpu"))
    found = {finding["holder"]: finding for finding in answer["findings"]}
    assert {holder: finding["kind"] for holder, finding in found.items()} == {
        "hidden": "growth",
        "spare": "unused-tensors",
    }
    assert found["spare"]["peak_saving_bytes"] == 4 * MIB
    (device,) = answer["devices"]
    assert device["device"] == "cpu"
    assert device["categories"]["parameters"] == 4 * 2 * 65 * 64


@pytest.mark.slow
def test_whether_deleting_a_checkpoint_allows_a_larger_batch(memfit):
    job, checkpoint_bytes = JOBS / "findings_puzzle.py", 2 * 4 * 2049 * 2048

    def largest(way):
        return memfit.json("fit", *exact_card("512MiB"), "--", sys.executable, job, way, "{batch}")[
            "batch_size"
        ]

    best = largest("function")
    assert largest("function-with-del") == best
    # The segments that a freed checkpoint leaves in the cache can move the answer by one.
    assert largest("global") < best - 1 <= largest("cpu")

    in_function = explain(memfit, job, "function", 16)
    assert in_function["findings"] == []
    (note,) = in_function["notes"]
    assert f"{job.name}:{line_of(job, 'torch.load')}" in note and "freed before the peak" in note

    for way, device, saving in (("global", 0, checkpoint_bytes), ("cpu", "cpu", 0)):
        (finding,) = explain(memfit, job, way, 16)["findings"]
        assert (finding["holder"], finding["device"]) == ('checkpoint["model"]', device)
        assert (finding["bytes"], finding["peak_saving_bytes"]) == (checkpoint_bytes, saving)
        assert finding["line"] == line_of(job, 'if way == "global"')
    (finding,) = explain(memfit, job, "cpu-model", 16)["findings"]
    assert (finding["holder"], finding["device"]) == ('checkpoint["model"]', "cpu")


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the script needs loader workers to be forked")
@pytest.mark.slow
def test_the_reference_classifier(memfit):
    job = JOBS / "reference_classifier.py"
    whole = ("--gpu", "rtx-4090", "--steps", "all")
    healthy = explain(memfit, job, flags=whole)
    assert healthy["findings"] == []
    for mistake, holder, text in (
        ("kept-checkpoint", 'checkpoint["model"]', "torch.load"),
        ("eval-with-grad", None, "logits = "),
        ("kept-losses", "history", "loss = cross_entropy(logits"),
        ("kept-outputs", "predictions", "maps = "),
    ):
        answer = explain(memfit, job, "--mistake", mistake, flags=whole)
        (finding,) = answer["findings"]
        assert (finding["holder"], finding["line"]) == (holder, line_of(job, text))
        cost = answer["devices"][0]["peak_requested_bytes"] - healthy["devices"][0]["peak_requested_bytes"]
        assert finding["peak_saving_bytes"] == pytest.approx(cost, rel=0.05)
        (short,) = explain(memfit, job, "--mistake", mistake)["findings"]
        assert (short["kind"], short["holder"]) == (finding["kind"], holder)
