"""Distributed jobs, of which one process stands for one rank."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import GIB, JOBS, MIB, caveat_codes, exact_card

TORCHRUN = Path(sys.executable).with_name("torchrun")
RANKS = JOBS / "ranks.py"
SHARDED = [TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", JOBS / "llama.py"]
SHARDED += ["--length", "8", "--steps", "1"]


def dry_run(memfit, *arguments):
    result = memfit("dry-run", "--gpu", "h100", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_the_answer_fits_the_first_and_the_last_rank(memfit):
    launch = [TORCHRUN, "--nnodes", "2", "--nproc-per-node", "4", "--rdzv-backend", "c10d"]
    job = [RANKS, "--batch-size", "{batch}", "--last-rank-mib", "200"]
    answer = memfit.json("fit", *exact_card("1GiB"), "--", *launch, *job)
    tried = {(trial["rank"], trial["batch_size"]): trial["fits"] for trial in answer["trials"]}
    best = answer["batch_size"]
    assert 80 <= best <= 82 and answer["world_size"] == 8
    assert tried[0, best] and tried[7, best] and not tried[7, best + 1] and tried[0, best + 20]
    assert answer["forked_runs"] > 0 and "rank-not-run" not in caveat_codes(answer)


@pytest.mark.slow
def test_nccl_has_an_allowance_and_another_ranks_card_is_noticed(memfit):
    job = ["--", TORCHRUN, "--nproc-per-node", "2", RANKS, "--mistake", "first-card"]
    answer = memfit.json("fit", "--gpu", "t4", *job)
    assert answer["overhead_bytes"] == 200 * MIB + 2 * GIB and not answer["provisional"]
    assert {"wrong-device", "one-rank", "nccl-buffers"} <= caveat_codes(answer)

    (finding,) = [
        f for f in memfit.json("explain", "--gpu", "t4", *job)["findings"] if f["kind"] == "wrong-device"
    ]
    assert (finding["device"], finding["bytes"]) == (0, 64 * MIB)
    assert "cuda:0" in RANKS.read_text().splitlines()[finding["line"] - 1]


def test_what_the_other_ranks_put_on_the_first_card_must_fit_there(memfit):
    job = [TORCHRUN, "--nproc-per-node", "8", RANKS, "--mistake", "first-card", "--batch-size"]
    refused = memfit.json("fit", *exact_card("1GiB"), "--", *job, 60, code=1)
    assert (refused["verdict"], refused["overhead_bytes"]) == ("cannot-run", 7 * 64 * MIB)


@pytest.mark.slow
def test_a_search_leaves_room_on_the_first_card_and_explain_agrees(memfit):
    job = [TORCHRUN, "--nproc-per-node", "8", RANKS, "--mistake", "first-card", "--batch-size"]
    assert 48 <= memfit.json("fit", *exact_card("1GiB"), "--", *job, "{batch}")["batch_size"] <= 51
    card = ["--gpu", "t4", "--memory", "1GiB", "--overhead", "0"]
    assert memfit.json("explain", *card, "--", *job, 60)["verdict"] == "cannot-run"


@pytest.mark.slow
def test_ranks_that_all_use_the_first_card_share_it(memfit):
    _, script = memfit.script("""
        import sys, torch
        torch.distributed.init_process_group("nccl")
        kept = torch.empty(int(sys.argv[1]) << 24, dtype=torch.uint8, device="cuda")
    """)
    job = [TORCHRUN, "--nproc-per-node", "4", script, "{batch}"]
    answer = memfit.json("fit", *exact_card("1GiB"), "--", *job)
    assert (answer["batch_size"], answer["overhead_bytes"]) == (16, 768 * MIB)


def test_nccls_allowance_follows_the_communicators(memfit):
    job = memfit.script("""
        import torch, torch.distributed as dist
        values, free = torch.ones(8, device="cuda"), [torch.cuda.mem_get_info()[0]]
        dist.init_process_group("nccl")
        for work in (
            lambda: dist.all_reduce(values),
            lambda: dist.all_reduce(values),
            lambda: dist.all_reduce(values, group=dist.new_subgroups(2)[0]),
            lambda: dist.all_to_all_single(torch.empty_like(values), values),
        ):
            work()
            free.append(torch.cuda.mem_get_info()[0])
        print([(before - after) >> 20 for before, after in zip(free, free[1:])])
    """)
    command = [TORCHRUN, "--nproc-per-node", "8", job[1]]
    assert dry_run(memfit, "--", *command) == [1024, 0, 1024, 7 * 480]
    refused = memfit.json("fit", "--gpu", "t4", "--memory", "4GiB", "--rank", 0, "--", *command, code=1)
    assert refused["overhead_bytes"] == (200 + 2048 + 7 * 480) * MIB


def test_a_pipelines_answer_is_provisional(memfit):
    job = memfit.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.send(torch.ones(8, device="cuda"), dist.get_rank() ^ 1)
    """)
    answer = memfit.json("fit", "--gpu", "t4", "--rank", 0, "--", TORCHRUN, "--nproc-per-node", "4", job[1])
    assert answer["provisional"] and "ranks-differ" in caveat_codes(answer)


def test_a_rank_of_a_job_that_has_none_gets_a_caveat(memfit):
    job = memfit.script("import torch; torch.empty(8, device='cuda')")
    assert "not-distributed" in caveat_codes(memfit.json("explain", "--gpu", "t4", "--rank", "3", "--", *job))


@pytest.mark.slow
def test_accelerate_launch(memfit):
    accelerate = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes", "4"]
    assert dry_run(memfit, "--", *accelerate, RANKS) == {"rank": 0, "world_size": 4, "cards": 4}


def test_a_script_that_spawns_its_own_workers(memfit, python):
    seen = dry_run(memfit, "--gpu-count", "2", "--", python, RANKS, "--spawn")
    assert seen == {"rank": 0, "world_size": 2, "cards": 2}


def assert_sharded(seen):
    half = 49_549_824  # Parameters of two bytes each, over two ranks.
    assert seen["parameter_count"] == half
    for name, expected in {"parameters": half, "gradients": half, "optimizer": 2 * half}.items():
        assert seen[name] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("wrap", ["fsdp2", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_sharded_bytes_agree_with_arithmetic(memfit, wrap):
    seen = dry_run(memfit, "--", *SHARDED, "--wrap", wrap)
    assert_sharded(seen)


@pytest.mark.slow
def test_real_ranks_agree_with_the_same_arithmetic(tmp_path):
    printed = subprocess.check_output(
        [*SHARDED, "--wrap", "fsdp2", "--device", "cpu"],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    )
    real = json.loads(printed)
    assert_sharded(real)


def test_the_timeout_does_not_start_again_once_ranks_are_found(memfit):
    # It shows its ranks as the probe would, without the seconds that importing torch takes.
    job = """
        sleep 2
        [ "$MEMFIT_PROBE_RANK" ] && exit
        echo '{"kind": "ranks", "world_size": 2, "ranks_per_node": 2}' >> "$MEMFIT_PROBE/records.jsonl"
        sleep 60
    """
    assert memfit("dry-run", "--gpu", "t4", "--timeout", "5m", "--", "sh", "-c", job).returncode == 0
    answer = memfit.json("fit", "--gpu", "t4", "--timeout", "3", "--", "sh", "-c", job, code=4)
    assert answer["error"]["code"] == "timeout"
