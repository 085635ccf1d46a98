"""The host's RAM: its parts, `--host-memory` and /dev/shm. benchmarks/host.py compares it with real runs."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import JOBS, MEMFIT, MIB, caveat_codes, exact_card

CARD = ("--gpu", "t4")
IMAGE_BYTES = 3 * 224 * 224 * 4


def loaders(*arguments):
    return ["--", sys.executable, JOBS / "loaders.py", *arguments]


def test_the_hosts_ram_limits_the_batch(memfit):
    free = memfit.json("fit", *CARD, *loaders("images", 64))
    assert free["host_peak_bytes"] == sum(free["host"].values())
    # Two batches for each of four workers, and the two that the job holds.
    assert free["host"]["shared_bytes"] == pytest.approx(10 * 64 * IMAGE_BYTES, rel=0.01)
    assert free["host"]["worker_bytes"] > 4 * 64 * IMAGE_BYTES

    limit = ("--host-memory", f"{free['host_peak_bytes'] + 100 * MIB}B")
    limited = memfit.json(
        "fit", *CARD, *limit, "--min", 32, "--multiple-of", 32, "--max", 256, *loaders("images", "{batch}")
    )
    assert (limited["batch_size"], limited["limited_by"]) == (64, "host-memory")

    refused = memfit.json("fit", *CARD, *limit, *loaders("images", 128), code=1)
    assert (refused["fits"], refused["limited_by"]) == (False, "host-memory")
    assert refused["shortfall_bytes"] == refused["host_peak_bytes"] - refused["host_memory_bytes"]
    assert memfit("explain", *CARD, *limit, *loaders("images", 128)).stdout.startswith(
        "Does not fit in the host's RAM"
    )


def test_workers_that_copy_python_objects(memfit):
    answer = memfit.json("explain", *CARD, *loaders("records", 8192))
    (finding,) = answer["findings"]
    assert (finding["kind"], finding["holder"], finding["device"]) == ("worker-copies", "Records.rows", "cpu")
    assert 256 * MIB < finding["bytes"] < answer["host"]["worker_bytes"]


@pytest.mark.slow
def test_workers_share_a_tensor(memfit):
    answer = memfit.json("explain", *CARD, *loaders("tokens", 64))
    assert answer["findings"] == []
    assert answer["host"]["worker_bytes"] < 100 * MIB < 100_000 * 4096 < answer["host"]["process_bytes"]
    assert "shared-memory-too-small" not in caveat_codes(answer)


def with_small_dev_shm(memfit, *arguments):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], check=False).returncode:
        pytest.skip("this machine gives no mount namespace")
    return subprocess.check_output([*small, MEMFIT, *arguments], cwd=memfit.folder, text=True)


def test_a_small_dev_shm_gets_a_warning(memfit):
    output = with_small_dev_shm(memfit, "fit", *CARD, *loaders("images", "64"))
    assert "which has 64.0 MiB on this machine" in " ".join(output.split())


SPAWNING = """
    import sys, torch
    if __name__ == "__main__":
        rows = torch.utils.data.TensorDataset(torch.empty(100, 1 << 18))
        options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": sys.argv[1]}
        model = torch.nn.PReLU().cuda()
        for (batch,) in torch.utils.data.DataLoader(rows, 5, **options):
            model(batch.cuda())
"""


@pytest.mark.parametrize(("start", "is_too_small"), [("spawn", True), ("fork", False)])
def test_a_data_sets_tensors_move_to_dev_shm_for_workers_that_are_not_forked(memfit, start, is_too_small):
    output = with_small_dev_shm(memfit, "fit", "--json", *CARD, "--", *memfit.script(SPAWNING), start)
    assert ("shared-memory-too-small" in caveat_codes(json.loads(output))) == is_too_small


def test_large_pinned_batches_are_not_rounded_if_the_job_says_so(memfit):
    job = ["--", *memfit.script(SPAWNING), "fork"]
    settings = [{}, {"PYTORCH_ALLOC_CONF": "pinned_max_round_threshold_mb:1"}]
    pinned = [memfit.json("fit", *CARD, *job, env=it)["host"]["pinned_bytes"] for it in settings]
    assert pinned == [4 * 8 * MIB, 4 * 5 * MIB]


def test_a_paged_optimizers_state_is_given_in_bytes(memfit):
    job = memfit.script("""
        import bitsandbytes, torch
        model = torch.nn.Linear(8192, 8192, bias=False, device="cuda", dtype=torch.bfloat16)
        optimizer = bitsandbytes.optim.PagedAdamW32bit(model.parameters())
        for _ in range(2):
            model(torch.ones(8, 8192, device="cuda", dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
    """)
    answer = memfit.json("fit", *exact_card("640MiB"), "--", *job)
    assert answer["managed_bytes"] == 2 * 4 * 8192**2
    assert answer["paging_bytes"] == answer["managed_bytes"] + answer["peak_reserved_bytes"] - 640 * MIB
    assert "managed-memory" in caveat_codes(answer)


def test_offloaded_activations_are_pinned_on_the_host(memfit):
    job = memfit.script("""
        import torch
        layers = (layer for _ in range(8) for layer in (torch.nn.Linear(512, 512), torch.nn.GELU()))
        model = torch.nn.Sequential(*layers).cuda()
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = model(torch.ones(1 << 14, 512, device="cuda")).sum()
        loss.backward()
    """)
    answer = memfit.json("fit", *CARD, "--", *job)
    assert answer["peak_allocated_bytes"] < 8 * 32 * MIB < 16 * 32 * MIB <= answer["host"]["pinned_bytes"]
