"""What runs on a card runs here, a fallback is never silent, and an error leads somewhere."""

import os
import pty
import termios

import pytest
from conftest import caveat_codes

T4 = ["--gpu", "t4"]


def test_the_range_of_a_guess_is_not_zero(memfit):
    job = memfit.script("""
        import torch
        for size in (8, 800):
            x = torch.nn.Linear(512, size, bias=False).cuda()(torch.randn(512, 512).cuda())[:4]
            low, high = torch.aminmax(x)
            ranges = [x.max() - x.min(), high - low, x.abs().max(), (x.amax(1) - x.amin(1))[0]]
            ranges += [(x.max(1).values - x.min(1).values)[3]]
            assert all(it.tolist() > 0 for it in ranges), ranges
        assert torch.zeros(9000).cuda().max().item() == 0
    """)
    result = memfit("dry-run", *T4, "--", *job)
    assert result.returncode == 0, result.stderr


def test_a_job_that_is_started_from_a_terminal_has_one(memfit):
    job = memfit.script("""
        import os, subprocess, torch
        assert os.get_terminal_size(0) == os.get_terminal_size() == (123, 45)
        assert subprocess.check_output(["stty", "size"]).split() == [b"45", b"123"]
        torch.ones(8).cuda()
    """)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (45, 123))
    assert memfit.json("fit", *T4, "--", *job, stdin=theirs)["fits"]
    os.close(ours)
    os.close(theirs)


def test_torch_hubs_weights_are_not_downloaded(memfit, tmp_path):
    job = memfit.script("""
        import sys, torch, torchvision
        weights = "DEFAULT" if sys.argv[1] == "trained" else None
        models = [torchvision.models.resnet18(weights=weights)]
        models += [torch.hub.load("pytorch/vision", "squeezenet1_1", weights=weights)]
        own = torch.nn.Linear(8, 8)
        if weights:
            own.load_state_dict(torch.hub.load_state_dict_from_url("http://127.0.0.1:1/own.pth")["model"])
        for model in models:
            model.cuda()(torch.randn(8, 3, 224, 224).cuda()).sum().backward()
    """)
    env = {"TORCH_HOME": str(tmp_path / "torch")}
    trained, new = (
        memfit.json("fit", *T4, "--no-weights", "--", *job, it, env=env) for it in ("trained", "new")
    )
    assert trained["peak_allocated_bytes"] == new["peak_allocated_bytes"] and not trained["provisional"]
    assert "weights-assumed" in caveat_codes(trained) and not (tmp_path / "torch").exists()


def test_an_extension_that_did_not_build_makes_the_answer_provisional(memfit):
    job = memfit.script("""
        import torch
        from torch.utils.cpp_extension import load_inline
        try:
            load_inline("fused", "", "#error no such kernel")
        except Exception:
            torch.ones(8).cuda()
    """)
    answer = memfit.json("fit", *T4, "--", *job)
    assert answer["provisional"] and "extension-not-built" in caveat_codes(answer)


@pytest.mark.parametrize(
    ("provider", "is_provisional"), [("CUDA", True), pytest.param("CPU", False, marks=pytest.mark.slow)]
)
def test_a_runtime_that_fell_back_to_the_cpu_makes_the_answer_provisional(memfit, provider, is_provisional):
    job = memfit.script(f"""
        import onnxruntime, onnxruntime.datasets, torch
        onnxruntime.disable_telemetry_events()
        model = onnxruntime.datasets.get_example("sigmoid.onnx")
        onnxruntime.InferenceSession(model, providers=["{provider}ExecutionProvider"])
        torch.ones(8).cuda()
    """)
    answer = memfit.json("fit", *T4, "--", *job)
    assert answer["provisional"] == ("ran-on-cpu" in caveat_codes(answer)) == is_provisional


@pytest.mark.quick
def test_a_library_with_its_own_cuda_runtime_is_not_blamed_on_the_job(memfit):
    job = memfit.script("""
        import ctypes
        driver, table = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        driver.cuInit(0)
        if code := driver.cuGetExportTable(ctypes.byref(table), bytes.fromhex("6bd5fb6c") + bytes(12)):
            raise RuntimeError(f"CUDA error {code}")
    """)
    assert memfit.json("fit", *T4, "--", *job, code=4)["error"]["code"] == "own-cuda-runtime"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import os; os.scandir('/no/such/train')", "--samples N"),
        ("import no_such_package", "cannot import no_such_package"),
        ("open('missing.pth')", "checkpoint"),
        ("input()", "typed input"),
        ("1 / 0", "the job failed"),
    ],
)
def test_the_hint_follows_from_the_exception(memfit, line, words):
    answer = memfit.json("fit", *T4, "--", *memfit.script(line), "{batch}", code=3)
    assert words in answer["error"]["message"] and "--min" not in answer["error"]["message"]


def test_an_error_that_a_guess_caused_says_so(memfit):
    job = memfit.script("""
        import torch
        x = torch.nn.Linear(512, 512).cuda()(torch.randn(512, 512).cuda())
        first = x[0, 0].item()
        print(1 / first)
    """)
    error = memfit.json("fit", *T4, "--", *job, code=4)["error"]
    assert error["code"] == "guessed-value" and "at job.py:4;" in error["message"]


def test_the_peak_of_an_installed_tool_is_at_its_own_line(memfit, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "tool.py").write_text(
        "import torch\ndef main():\n"
        "    torch.nn.Linear(4096, 4096).cuda()(torch.empty(8192, 4096, device='cuda')).sum().backward()\n"
    )
    job = memfit.script("import sys\nfrom tool import main\nsys.exit(main())")
    for command in ("fit", "explain"):
        answer = memfit.json(command, *T4, "--", *job, env={"PYTHONPATH": str(folder)})
        assert (answer["peak_at"]["file"], answer["peak_at"]["line"]) == (str(folder / "tool.py"), 3)
    peak = answer["devices"][0]["peak"]
    assert (peak["file"], peak["line"]) == (str(folder / "tool.py"), 3)


def test_a_model_that_reads_values_on_both_devices_takes_little_ram(memfit):
    job = memfit.script("""
        import torch
        class Model(torch.nn.Linear):
            def forward(self, x, lengths):
                longest = [int(torch.tensor(lengths).cuda().max()) for _ in range(9)]
                return super().forward(x[: max(longest)])
        model = Model(8, 8).cuda()
        for _ in range(9):
            model(torch.ones(9, 8).cuda(), [3, 5]).sum().backward()
    """)
    assert memfit.json("fit", *T4, "--", *job)["host_peak_bytes"] < 2 << 30
