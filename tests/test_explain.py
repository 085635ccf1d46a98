"""`memfit explain` on snapshots and saved traces, its replay against PyTorch's allocator, and its outputs."""

import base64
import csv
import gzip
import io
import json
import os
import pickle
import zipfile

import pytest
from conftest import GIB, JOBS, MIB, ROOT, caveat_codes

BASE = 0x7F00_0000_0000
SAVED = ROOT / "crates/memfit-trace/tests/data/version-1.trace"


def frames(line):
    return [
        {"filename": "??", "name": "at::empty", "line": 0},
        {"filename": r"C:\env\Lib\site-packages\torch\functional.py", "name": "einsum", "line": 400},
        {"filename": r"C:\work\train.py", "name": "main", "line": line},
    ]


def pinned_snapshot(segments=4):
    """Each segment of 100 MiB is kept from release by 2 MiB. Then a larger tensor needs a new one."""
    events, final = [], []

    def record(action, address, size, line=1):
        events.append({"action": action, "addr": address, "size": size, "stream": 0, "frames": frames(line)})

    for number in range(segments + 1):
        address, size = BASE + number * GIB, (100 + 2 * number) * MIB
        record("segment_alloc", address, size)
        record("alloc", address, size, line=10)
        blocks = [{"size": size, "requested_size": size, "state": "active_allocated"}]
        if number < segments:
            record("free_requested", address, size)
            record("free_completed", address, size)
            record("alloc", address, size - 2 * MIB, line=11)
            record("alloc", address + size - 2 * MIB, 2 * MIB, line=12)
            blocks = [
                {"size": size - 2 * MIB, "requested_size": 1, "state": "inactive"},
                {"size": 2 * MIB, "requested_size": 2 * MIB, "state": "active_allocated"},
            ]
        segment = {"address": address, "total_size": size, "blocks": blocks}
        final.append({"device": 0, "stream": 0, "segment_type": "large", **segment})
        if number > 0:
            record("free_completed", address - GIB, size - 4 * MIB)
    return {"segments": final, "device_traces": [events]}


def save(memfit, content, name="input"):
    (memfit.folder / name).write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return name


def assert_adds_up(device):
    requested = device["peak_requested_bytes"]
    assert sum(device["categories"].values()) == requested
    assert sum(row["bytes"] for row in device["by_line"]) == requested
    assert requested + device["rounding_bytes"] + device["cache_bytes"] == device["peak_reserved_bytes"]


def test_real_snapshots_give_their_peaks_and_replay_exactly(memfit, shared):
    folder = shared / "data/snapshots"
    for row in csv.DictReader((folder / "index.csv").read_text().splitlines()):
        answer = memfit.json("explain", folder / row["file"])
        device = answer["devices"][0]
        assert_adds_up(device)
        assert ("inconsistent" in caveat_codes(answer)) == (row["replays_exactly"] == "no"), row
        for key in ("peak_requested_bytes", "peak_reserved_bytes"):
            assert not row[key] or device[key] == int(row[key]), row
        if row["replays_exactly"] == "yes":
            replay = device["replay"]
            assert replay["exact"] and not answer["findings"], row
            assert replay["default_bytes"] == int(row["from_empty_default_bytes"]), row
            assert replay["expandable_bytes"] == int(row["from_empty_expandable_bytes"]), row
            assert device["peak_requested_bytes"] <= replay["pool_bytes"] <= replay["expandable_bytes"], row
        elif row["replays_exactly"] == "no events":
            assert device["replay"] is None and "no-events" in caveat_codes(answer), row


def test_the_model_follows_pytorchs_allocator(memfit, python):
    """Of two equal free blocks, the newest torch takes the oldest segment's, and the oldest the lowest."""
    card = ["--gpu", "t4", "--memory", "1GiB", "--overhead", "0"]
    result = memfit("dry-run", *card, "--", python, JOBS / "random_workloads.py", 3)
    assert result.returncode == 0, result.stderr
    cases = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(cases) == 24 and sum(case["refusals"] > 0 for case in cases) >= 12
    for case in cases:
        answer = memfit.json("explain", save(memfit, base64.b64decode(case["snapshot"])))
        (device,) = answer["devices"]
        assert device["replay"]["exact"], case["name"]
        assert device["replay"]["recorded_expandable"] == case["expandable"], case["name"]
        assert {key: device[key] for key in case["peaks"]} == case["peaks"], case["name"]
        assert ("mid-run" in caveat_codes(answer)) == case["late"], case["name"]
        assert_adds_up(device)


@pytest.mark.quick
def test_fragmentation_names_the_line_that_pins_the_segments(memfit):
    answer = memfit.json("explain", "--fail-on-findings", save(memfit, pinned_snapshot()), code=1)
    (finding,), replay = answer["findings"], answer["devices"][0]["replay"]
    assert replay["exact"]
    assert (finding["kind"], finding["file"], finding["line"]) == ("fragmentation", r"C:\work\train.py", 12)
    assert finding["peak_saving_bytes"] == replay["default_bytes"] - replay["expandable_bytes"]
    assert finding["bytes"] == (98 + 100 + 102) * MIB and "expandable_segments:True" in finding["fix"]


def test_the_fix_of_fragmentation_keeps_the_jobs_other_settings(memfit):
    settings = {"allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": "pinned_num_register_threads:8,$(x)"}}
    (finding,) = memfit.json("explain", save(memfit, pinned_snapshot() | settings))["findings"]
    assert "PYTORCH_CUDA_ALLOC_CONF=pinned_num_register_threads:8,expandable_segments:True." in finding["fix"]

    job = memfit.script("""
        import torch
        def block(mib): return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        pins = []
        for mib in range(100, 110, 2):
            block(mib)
            pins.append([block(mib - 2), block(2)][1])
        [pin.sum() for pin in pins]
    """)
    answer = memfit.json(
        "explain", "--gpu", "t4", "--", *job, env={"PYTORCH_ALLOC_CONF": "pinned_num_register_threads:8"}
    )
    (fix,) = [it["fix"] for it in answer["findings"] if it["kind"] == "fragmentation"]
    assert " PYTORCH_ALLOC_CONF=pinned_num_register_threads:8,expandable_segments:True." in fix


@pytest.mark.quick
def test_every_container_gives_the_same_answer(memfit):
    snapshot = pinned_snapshot()
    expected = memfit.json("explain", save(memfit, snapshot), "--save", "kept")
    files = [pickle.dumps(snapshot, protocol) for protocol in (2, 3, 5)]
    files += [gzip.compress(files[0]), (memfit.folder / "kept").read_bytes()]
    snapshot["device_traces"][0][0].update(later_key={1, 2}, metadata=b"bytes", huge=1 << 80)
    files.append(pickle.dumps({"host_traces": [[None, -1.5]], **snapshot}))
    for content in files:
        assert memfit.json("explain", save(memfit, content, "other.txt")) == expected
    with (memfit.folder / "input").open("rb") as file:
        assert memfit.json("explain", "-", stdin=file) == expected


@pytest.mark.quick
def test_layouts_without_events_and_with_several_devices(memfit):
    snapshot = pinned_snapshot()
    (bare,) = memfit.json("explain", save(memfit, snapshot["segments"]))["devices"]
    assert (bare["peak_requested_bytes"], bare["peak_reserved_bytes"]) == (116 * MIB, 520 * MIB)
    assert bare["replay"] is None

    snapshot["segments"] += [{**segment, "device": 2} for segment in snapshot["segments"]]
    snapshot["device_traces"] += [[], snapshot["device_traces"][0]]
    first, second = memfit.json("explain", save(memfit, snapshot))["devices"]
    assert second == {**first, "device": 2}

    snapshot["segments"].pop()
    assert "inconsistent" in caveat_codes(memfit.json("explain", save(memfit, snapshot)))
    assert memfit.json("explain", save(memfit, {"segments": [], "device_traces": [[]]}))["devices"] == []


@pytest.mark.quick
def test_card_flags_mark_the_budget_of_a_snapshot(memfit):
    name = save(memfit, pinned_snapshot())
    assert memfit.json("explain", name)["card"] is None
    for memory, fits in (("600MiB", True), ("500MiB", False)):
        (device,) = memfit.json("explain", name, "--memory", memory, "--overhead", "10MiB")["devices"]
        assert (device["fits"], device["total_bytes"]) == (fits, 530 * MIB)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("model/data.pkl", b"")
    return content.getvalue()


BAD_FILES = {
    "empty": [b"", gzip.compress(b"")],
    "truncated": [pickle.dumps(pinned_snapshot())[:-9], SAVED.read_bytes()[:-20]],
    "checkpoint": [zipped(), b'\x80\x02\0\0\0\0\0\0{"a":1}', pickle.dumps(0x1950A86A20F9469CFC6C, 2)],
    "run code": [pickle.dumps(MakesFolder(), 2), pickle.dumps({"segments": [MakesFolder()]}, 5)],
    "other data": [pickle.dumps({"epoch": 3}), pickle.dumps([1, 2])],
    "protocol 0": [pickle.dumps({"segments": []}, 0)],
    "newer memfit": [SAVED.read_bytes().replace(b"\n\x01", b"\n\x02", 1)],
    "no out-of-memory message": [b"Epoch 1: loss 0.3\n"],
}


@pytest.mark.parametrize("cause", BAD_FILES)
@pytest.mark.quick
def test_a_bad_file_is_named_by_its_cause(memfit, cause):
    for content in BAD_FILES[cause]:
        assert cause in memfit.json("explain", save(memfit, content), code=2)["error"]["message"]
    assert not (memfit.folder / "was-run").exists()


@pytest.mark.quick
def test_bad_usage(memfit):
    name = save(memfit, pinned_snapshot())
    cases = {
        "directory": ["."],
        "does not exist": ["missing"],
        "after --": ["python", "train.py"],
        "not both": [name, "--", "python"],
        "for a command": [name, "--steps", "3"],
        "put a number": ["--gpu", "t4", "--", "python", "{batch}"],
    }
    for cause, arguments in cases.items():
        assert cause in memfit.json("explain", *arguments, code=2)["error"]["message"]


@pytest.mark.quick
def test_outputs_replace_only_earlier_outputs(memfit):
    name, notes = save(memfit, pinned_snapshot()), save(memfit, b"mine", "notes.txt")
    (memfit.folder / "link").symlink_to(name)
    for _ in range(2):
        memfit.json("explain", name, "--save", "kept", "--html", "page.html")
    before = {path: path.read_bytes() for path in memfit.folder.iterdir()}
    job = ["--gpu", "t4", "--", "no-such-program"]
    cases = [
        ("also an input", [name, "--force", "--html", "link"]),
        ("also an input", [name, "--against", "kept", "--save", "kept"]),
        ("also an input", ["--force", "--save", notes, *job, notes]),
        ("--force", [name, "--save", notes]),
        ("--force", [name, "--html", "kept"]),
        ("same file", [name, "--save", "new", "--html", "./new"]),
        ("cannot write", ["--html", "missing/page.html", *job]),
        ("directory", ["--save", ".", *job]),
    ]
    for cause, arguments in cases:
        assert cause in memfit.json("explain", *arguments, code=2)["error"]["message"]
    assert {path: path.read_bytes() for path in memfit.folder.iterdir()} == before
    memfit.json("explain", name, "--save", notes, "--force")
    assert (memfit.folder / notes).read_bytes() == before[memfit.folder / "kept"]


def test_a_command_past_its_card_is_saved_and_compared(memfit):
    job = memfit.script("""
        import torch
        model = torch.nn.Linear(16384, 16384, bias=False, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            model(torch.zeros(8, 16384, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    answer = memfit.json("explain", "--gpu", "t4", "--memory", "1.5GiB", "--save", "kept", "--", *job)
    (device,) = answer["devices"]
    assert_adds_up(device)
    assert (device["categories"]["parameters"], device["fits"]) == (GIB, False)
    assert answer["coverage"]["optimizer_steps"] == 3 and device["replay"]["exact"]
    assert memfit.json("explain", "kept") == answer

    baseline = save(memfit, pinned_snapshot())
    comparison = memfit.json("explain", "kept", "--against", baseline)["comparison"]
    (changes,) = comparison["devices"]
    for rows in (changes["lines"], changes["categories"]):
        assert sum(row["change_bytes"] for row in rows) == changes["peak_requested"]["change_bytes"]
    assert [finding["kind"] for finding in comparison["resolved_findings"]] == ["fragmentation"]
