"""Which card a question is about, what that card refuses, and `memfit calibrate`."""

import json
import subprocess
import sys

import pytest
from conftest import GIB, JOBS, MEMFIT, MIB, ROOT, caveat_codes, python_of

FIRST_VERSION = ROOT / "crates/memfit-device/tests/data/version-1.card.json"
# It needs no torch, and prints the number of cards and the size of the first.
COUNTS_CARDS = """
import ctypes, sys
driver, handle, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_int()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0)
driver.cuCtxSetCurrent(handle)
driver.cuDeviceGetCount(ctypes.byref(count))
assert count.value == int(sys.argv[1]), count
assert not driver.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(1 << 20))
"""


def fit(memfit, *flags, cards=1, **options):
    return memfit.json("fit", *flags, "--", *memfit.script(COUNTS_CARDS), cards, **options)


@pytest.mark.quick
def test_an_instance_sets_the_card_their_number_and_the_hosts_ram(memfit):
    answer = fit(memfit, "--gpu", "p4d.24xlarge", cards=8)
    assert answer["gpu"] == "a100-40gb" and answer["instance"]["host_memory_bytes"] == 1152 * GIB
    assert fit(memfit, "--gpu", "p4d.24xlarge", "--gpu-count", "2", cards=2)["fits"]


@pytest.mark.quick
def test_an_estimated_total_is_labelled(memfit):
    assert "total-estimated" in caveat_codes(fit(memfit, "--gpu", "a100-40gb-1g.5gb"))
    assert "total-estimated" not in caveat_codes(fit(memfit, "--gpu", "t4"))


@pytest.mark.quick
def test_totals_are_no_higher_than_public_logs_show(memfit):
    seen = {"rtx-a4000": 14_993, "rtx-a5000": 22_721, "rtx-a6000": 45_400, "rtx-6000-ada": 45_400}
    seen |= {
        "gtx-1650": 3712,
        "gtx-1660-ti": 5747,
        "rtx-2060-6gb": 5735,
        "rtx-3060-ti": 7833,
        "rtx-3070": 7753,
    }
    listed = memfit.json("gpus")
    cards = {card["name"]: card for card in listed["devices"]}
    assert {name: cards[name]["total_bytes"] // MIB for name in seen} == seen
    assert cards["h100-80gb"]["overhead_bytes"] >= 770 * MIB
    assert {it["gpu"] for it in listed["instances"] if "A10_v5" in it["name"]} == {"a10-24q"}


@pytest.mark.quick
def test_a_context_that_loads_every_kernel_is_larger(memfit):
    assert fit(memfit, "--gpu", "a100", env={"CUDA_MODULE_LOADING": "EAGER"})["overhead_bytes"] >= 1429 * MIB


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.quick
def test_a_card_file_of_version_1_opens_however_it_was_saved(memfit, tmp_path, encoding):
    (tmp_path / "our card, 2").write_text(FIRST_VERSION.read_text(), encoding, newline="\r\n")
    answer = fit(memfit, "--gpu", "our card, 2")
    assert (answer["gpu"], answer["memory_bytes"]) == ("NVIDIA L4", 23_583_784_960)
    assert answer["overhead_bytes"] == 238 * MIB and "overhead-estimated" not in caveat_codes(answer)


@pytest.mark.parametrize(("text", "words"), [(None, "check the path"), ("", "EOF"), ("[]", "`format`")])
@pytest.mark.quick
def test_a_bad_card_file_is_named(memfit, tmp_path, text, words):
    if text is not None:
        (tmp_path / "card.json").write_text(text)
    error = fit(memfit, "--gpu", "card.json", code=2)["error"]
    assert error["code"] == "bad-card-file" and words in error["message"]


@pytest.mark.quick
def test_a_denied_card_is_skipped_slices_count_and_cudas_order_decides(memfit, tmp_path):
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(
            ["cc", "-shared", "-fPIC", JOBS / "cards_machine.c", "-o", tmp_path / name], check=True
        )
    machine = {"LD_LIBRARY_PATH": str(tmp_path), "MEMFIT_LEDGER": str(tmp_path)}
    cards = memfit.json("top", env=machine)["devices"]
    assert [(card["uuid"][:6], card["total_bytes"] // MIB) for card in cards] == [
        ("GPU-01", 15000),
        ("MIG-04", 4800),
        ("MIG-05", 9700),
        ("GPU-03", 24000),
    ]
    answer = fit(memfit, env=machine)
    assert (answer["gpu"], answer["memory_bytes"]) == ("rtx-4090", 24000 * MIB)


def test_a_torch_with_no_code_for_the_card_is_in_the_first_line(memfit):
    result = memfit("fit", "--gpu", "v100", "--", *memfit.script("import torch; torch.ones(1).cuda()"))
    assert result.stdout.startswith("The job's torch has no code for this card.")
    assert "capability 7.0" in result.stdout and result.returncode == 1


LAUNCHES = (
    COUNTS_CARDS.replace("int(sys.argv[1])", "1")
    + """
if driver.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(int(sys.argv[1]) << 12)):
    sys.exit("out of memory")
if driver.cuLaunchKernel(None, 1, 3 * int(sys.argv[1]), 1, 32, 1, 1, 0, None, None, None):
    sys.exit("invalid argument")
"""
)


@pytest.mark.quick
def test_a_search_ends_at_the_largest_grid(memfit):
    answer = memfit.json("fit", "--gpu", "t4", "--", *memfit.script(LAUNCHES), "{batch}")
    assert (answer["batch_size"], answer["limited_by"]) == (65_535 // 3, "launch")
    assert "65535 blocks along y" in answer["launch_limit"]


@pytest.mark.slow
def test_a_search_ends_at_32_bit_indexing(memfit):
    source = """
        import sys, torch
        images = torch.empty(int(sys.argv[1]), 1, 1024, 1024, dtype=torch.half, device="cuda")
        torch.nn.functional.pad(images, (0, 0, 0, 0), mode="replicate")
    """
    answer = memfit.json("fit", "--gpu", "h100", "--", *memfit.script(source), "{batch}")
    assert answer["limited_by"] == "launch" and 0.99 * 2047 <= answer["batch_size"] <= 2047


@pytest.mark.slow
def test_attention_on_the_oldest_torch_stops_at_65535_rows(memfit):
    source = """
        import sys, torch
        rows = torch.empty(int(sys.argv[1]), 2, 4, 16, device="cuda")
        torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)
    """
    job = [python_of("cuda12"), memfit.script(source)[1], "{batch}"]
    answer = memfit.json("fit", "--gpu", "t4", "--", *job)
    assert (answer["batch_size"], answer["limited_by"]) == (65_535, "launch")


def calibrate(memfit, *card):
    """A dry run's null GPU plays the card. Its files are private, so the card file is printed."""
    script = '"$0" calibrate --json --python "$1" > answer; echo $?; cat answer card.json'
    outer = ["dry-run", "--gpu", "l4", "--memory", "20GiB", "--overhead", "0", *card, "--"]
    result = memfit(*outer, "sh", "-c", script, MEMFIT, sys.executable)
    code, rest = result.stdout.split("\n", 1)
    answer, end = json.JSONDecoder().raw_decode(rest)
    (memfit.folder / "card.json").write_text(rest[end:])
    return int(code), answer


@pytest.mark.slow
def test_calibration_agrees_with_the_null_gpu(memfit):
    code, answer = calibrate(memfit)
    assert code == 0 and answer["agrees"] and all(job["real"] == job["dry"] for job in answer["jobs"])
    assert "card-disagreed" not in caveat_codes(fit(memfit, "--gpu", "card.json"))


def test_calibration_finds_a_card_that_needs_more_and_its_file_says_so(memfit):
    code, answer = calibrate(memfit, "--workspace", "1GiB")
    assert code == 1 and not answer["agrees"] and answer["limit"]["works"] and answer["pool"]["works"]
    assert all(job["agrees"] != job["name"].startswith("cnn") for job in answer["jobs"])
    text = (memfit.folder / "card.json").read_text()
    assert json.loads(text).keys() == json.loads(FIRST_VERSION.read_text()).keys() and "/" not in text
    later = fit(memfit, "--gpu", "card.json")
    assert later["memory_bytes"] == 20 * GIB and "card-disagreed" in caveat_codes(later)


@pytest.mark.quick
def test_calibration_without_a_card_says_so_and_writes_nothing(memfit, tmp_path):
    error = memfit.json("calibrate", code=2, env={"CUDA_VISIBLE_DEVICES": ""})["error"]
    assert error["code"] == "no-card" and not list(tmp_path.iterdir())
