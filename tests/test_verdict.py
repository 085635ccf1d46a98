"""One verdict, in every form of output."""

import json
import re
import sys

import memfit as api
import pytest
from conftest import GIB, caveat_codes, exact_card, slow

JOB = """
    import sys, torch
    rows = torch.empty(int(sys.argv[1]), 1 << 20, device="cuda")
    if sys.argv[2] == "fft":
        torch.fft.rfft(rows[:1])
"""
# For each severity: the flags and the job's mode that raise such a caveat, its code, and what follows.
SEVERITIES = {
    "fatal": (["--gpu", "v100"], "plain", "no-kernels", "cannot-run", "has no code for this card"),
    "unseen": (["--gpu", "t4"], "fft", "cufft-workspace", "fits", "cuFFT's workspace is not counted"),
    "estimate": (["--gpu", "t4"], "plain", "overhead-estimated", "fits", None),
    "note": (["--gpu", "t4", "--overhead", "0", "--rank", "1"], "plain", "not-distributed", "fits", None),
}


@pytest.mark.parametrize("severity", ["fatal", "unseen", "estimate", *slow("note")])
def test_a_severity_has_its_verdict_in_every_output(memfit, tmp_path, severity):
    flags, mode, code, verdict, reason = SEVERITIES[severity]
    script, fits, provisional = memfit.script(JOB), verdict == "fits", severity == "unseen"

    def holds_in_json(answer):
        assert (answer["fits"], answer["verdict"], answer["provisional"]) == (fits, verdict, provisional)
        assert {caveat["code"]: caveat["severity"] for caveat in answer["caveats"]}[code] == severity
        assert [reason in it for it in answer["reasons"]] == [True] * bool(reason)

    def holds_in_words(line):
        assert ("provisional" in line.lower(), "cannot run" in line.lower()) == (provisional, not fits), line
        assert (reason or "") in line and (fits or not re.search(r"\bfits\b|Largest", line, re.I)), line

    def holds_in_text(*arguments):
        result = memfit("fit", *flags, *arguments)
        assert result.returncode == (0 if fits else 1), result.stderr
        holds_in_words(result.stdout.splitlines()[0])
        return result.stdout

    holds_in_text("--", *script, 1, mode)
    table = holds_in_text("--gpu", flags[1], "--fraction", 1, "--max", 2, "--", *script, "{batch}", mode)
    assert table.count("cannot run  " if not fits else "2 (--max)" + " *" * provisional) >= 2 - (not fits)

    options = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2])}
    result = api.fit([*script, "{batch}", "{mode}"], cwd=tmp_path, max=2, vary={"mode": [mode]}, **options)
    for answer in (result, *result.variants):
        holds_in_json(answer.to_dict())
        assert (answer.fits, answer.verdict, answer.provisional) == (fits, verdict, provisional)
    assert result.variants[0].batch_size == (2 if fits else None)
    holds_in_words(repr(result).splitlines()[0])

    explained = memfit("explain", *flags, "--save", "trace", "--html", "page.html", "--", *script, 1, mode)
    holds_in_words(explained.stdout.splitlines()[0])
    tone, heading = re.search(r'<h1 class="(\w*)">(.*?)</h1>', (tmp_path / "page.html").read_text()).groups()
    holds_in_words(heading.replace("&#39;", "'"))
    assert tone == ("bad" if not fits else "doubtful" if provisional else "good")
    saved = memfit.json("explain", "trace")
    holds_in_json(saved)
    assert saved["devices"][0]["fits"] == fits


def test_a_table_fits_if_one_card_does_and_each_row_has_its_own_verdict(memfit):
    answer = memfit.json("fit", "--gpu", "v100,t4", "--", *memfit.script(JOB), 1, "plain")
    assert [row["verdict"] for row in (answer, *answer["cards"])] == ["fits", "cannot-run", "fits"]
    assert ["no-kernels" in caveat_codes(row) for row in answer["cards"]] == [True, False]


def test_samples_of_one_size_leave_the_answer_final(memfit):
    job = memfit.script("""
        import torch
        class Images(torch.utils.data.Dataset):
            def __len__(self): return 10**6
            def __getitem__(self, index): return torch.zeros(3, 64, 64)
        model = torch.nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for images in torch.utils.data.DataLoader(Images(), 4096, shuffle=True):
            model(images.cuda()).sum().backward()
            optimizer.step()
    """)
    answer = memfit.json("fit", "--gpu", "t4", "--", *job)
    assert (
        answer["coverage"]["samples_seen"] < answer["coverage"]["samples_total"] and not answer["provisional"]
    )
    shortened = memfit.json("fit", "--gpu", "t4", "--steps", 2, "--", *job)
    assert shortened["provisional"] and shortened["reasons"][0].startswith("memfit saw only")


def test_unread_samples_of_one_size_matter_if_the_model_trims_them(memfit):
    job = memfit.script("""
        import torch
        class Padded(torch.utils.data.Dataset):
            def __len__(self): return 10**6
            def __getitem__(self, index): return torch.zeros(512, 8), torch.tensor(index // 256 % 100 + 1)
        class Trimming(torch.nn.Linear):
            def forward(self, rows, lengths): return super().forward(rows[:, : int(lengths.max())]).sum()
        model = Trimming(8, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rows, lengths in torch.utils.data.DataLoader(Padded(), 256):
            model(rows.cuda(), lengths).backward()
            optimizer.step()
    """)
    answer = memfit.json("fit", "--gpu", "t4", "--", *job)
    assert answer["provisional"] and "data-unseen" in caveat_codes(answer)


def test_an_instances_ram_limits_the_batch_and_too_little_cannot_run(memfit):
    job = memfit.script("""
        import sys, torch
        kept = torch.empty(int(sys.argv[1]), 1 << 30)
        torch.empty(int(sys.argv[1]), 1 << 20, device="cuda")
    """)
    answer = memfit.json("fit", "--gpu", "g5.xlarge", "--max", 5, "--", *job, "{batch}")
    assert (answer["batch_size"], answer["limited_by"], answer["provisional"]) == (3, "host-memory", False)
    refused = memfit.json("fit", "--gpu", "g5.xlarge", "--", *job, 4, code=1)
    assert (refused["verdict"], refused["host_memory_bytes"]) == ("cannot-run", 16 * GIB // 10 * 9)
    assert "instance-ram-too-small" in caveat_codes(refused)


UNCHECKED_LAUNCH = """
    import ctypes, sys
    driver, handle, batch = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), int(sys.argv[1])
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0)
    driver.cuCtxSetCurrent(handle)
    if driver.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(batch << 12)):
        sys.exit("out of memory")
    driver.cuLaunchKernel(None, 1, 3 * batch, 1, 32, 1, 1, 0, None, None, None)
"""


@pytest.mark.quick
def test_a_launch_that_the_card_refuses_does_not_fit_though_the_job_goes_on(memfit):
    job = memfit.script(UNCHECKED_LAUNCH)
    assert memfit.json("fit", "--gpu", "t4", "--", *job, 30_000, code=1)["verdict"] == "cannot-run"
    answer = memfit.json("fit", "--gpu", "t4", "--", *job, "{batch}")
    assert (answer["batch_size"], answer["limited_by"]) == (65_535 // 3, "launch")


def test_a_failure_keeps_its_caveats(memfit, tmp_path):
    job = memfit.script("import torch; torch.ones(1).cuda(); raise KeyError('late')")
    result = memfit("fit", "--json", "--gpu", "v100", "--", *job)
    assert result.returncode == 3 and "has no code for a card" in result.stderr
    assert "no-kernels" in caveat_codes(json.loads(result.stdout))


DEEP = """
    import torch
    model = torch.nn.Sequential(*(torch.nn.GELU() for _ in range(16)), torch.nn.Linear(1024, 1)).cuda()
    model.insert(0, torch.nn.Linear(1024, 1024).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.fft.rfft(torch.ones(8, device="cuda"))
    for _ in range(2):
        model(torch.empty(1 << 14, 1024, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("ram", [[], *slow(["--host-memory", "8GiB"])], ids=["unknown", "known"])
def test_advice_keeps_its_caveats_and_offloads_only_within_known_ram(memfit, ram):
    answer = memfit.json("fit", *exact_card("400MiB"), *ram, "--advise", "--", *memfit.script(DEEP), code=1)
    (offloading,) = [row for row in answer["advice"] if row["kind"] == "offload-activations"]
    assert offloading["fits"] and offloading["provisional"] and offloading["coverage"]["whole_run"]
    assert "cufft-workspace" in caveat_codes(offloading)
    assert ("ram-unknown" in caveat_codes(offloading)) == (not ram)
    plan = answer["plan"]
    assert ("offload-activations" in {change["kind"] for change in plan["changes"]}) == bool(ram)
    # Too large is final. The first line is in doubt only where it promises a plan.
    assert answer["provisional"] == plan["provisional"] == plan["fits"] == bool(ram)


@pytest.mark.parametrize(("joint", "provisional"), [(";", False), ("&", True)])
def test_several_processes_are_in_doubt_only_if_they_share_the_card(memfit, joint, provisional):
    script = memfit.script("""
        import os, sys, time, torch
        kept = torch.ones(1).cuda()
        open(sys.argv[1], "w")
        while sys.argv[2] == "&" and not (os.path.exists("a") and os.path.exists("b")):
            time.sleep(0.01)
    """)[1]
    job = f"{sys.executable} {script} a '{joint}' {joint} {sys.executable} {script} b '{joint}'; wait"
    answer = memfit.json("explain", "--gpu", "t4", "--", "sh", "-c", job)
    assert "several-processes" in caveat_codes(answer) and answer["provisional"] == provisional
