"""Packages that take nvcc to install: their stand-ins, and what is said when a job does without them."""

import json
import sys

import pytest
from conftest import GIB, JOBS, MIB, caveat_codes, python_of

A100 = ["--gpu", "a100-80gb"]
ALL = ["--with", "flash-attn,xformers,apex"]
OPTIONAL = """
    import torch
    try:
        from flash_attn import flash_attn_func
    except ImportError:
        flash_attn_func = lambda q, k, v: torch.einsum("bqhd,bkhd->bhqk", q, k)
    q = torch.randn(8, 4096, 16, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    flash_attn_func(q, q, q).sum().backward()
"""


def measure(memfit, *cases, python=sys.executable, gpu="h100"):
    """What each case of jobs/stand_ins.py keeps after its forward pass, and its peak."""
    result = memfit("dry-run", "--gpu", gpu, *ALL, "--", python, JOBS / "stand_ins.py", *cases)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_a_job_that_only_tries_the_import_is_provisional_until_told(memfit):
    job = memfit.script(OPTIONAL)
    unsure, has, lacks = (
        memfit.json("fit", *A100, *flags, "--", *job)
        for flags in ([], ["--with", "flash-attn"], ["--with", "none"])
    )
    assert unsure["provisional"] and "failed at job.py:4" in str(unsure["caveats"])
    assert not has["provisional"] and "stood-in" in caveat_codes(has) and not lacks["provisional"]
    assert has["peak_allocated_bytes"] < GIB < 4 * GIB < lacks["peak_allocated_bytes"]


def test_transformers_gets_the_stand_in_that_it_cannot_run_without(memfit):
    job = memfit.script("""
        import torch, transformers
        config = transformers.LlamaConfig(vocab_size=99, hidden_size=512, num_hidden_layers=2)
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="flash_attention_2"
        ).cuda()
        ids = torch.ones(2, 512, dtype=torch.long, device="cuda")
        model(ids, labels=ids).loss.backward()
        mask = (torch.arange(512) < torch.tensor([[512], [100]])).long().cuda()
        model(ids, attention_mask=mask, labels=ids).loss.backward()
    """)
    answer = memfit.json("fit", *A100, "--", *job)
    assert answer["fits"] and "stood-in" in caveat_codes(answer) and not answer["provisional"]


def test_a_card_that_the_real_kernel_refuses_is_refused(memfit):
    job = memfit.script(OPTIONAL.replace("bfloat16", "float16"))
    assert "Ampere" in memfit.json("fit", "--gpu", "t4", *ALL, "--", *job, code=3)["error"]["output"]


@pytest.mark.quick
def test_a_part_that_the_stand_in_lacks_is_not_the_jobs_fault(memfit):
    job = memfit.script("import apex.transformer")
    assert memfit.json("fit", *A100, "--", *job, code=4)["error"]["code"] == "stand-in-incomplete"


def test_the_stand_ins_allocate_what_the_real_kernels_do(memfit):
    found = measure(memfit, "flash*", "pytorch*", "apex*", gpu="a100-80gb")
    for form in ("", "_grouped", "_wide"):
        assert found["flash" + form] == pytest.approx(found["pytorch" + form], rel=0.01)

    tensor, sums = 4 * 1000 * 16 * 64 * 2, 4 * 16 * 1000 * 4
    assert found["flash"] == found["flash_packed"] and found["flash"][0] == tensor + sums
    assert found["flash_deterministic"][1] == found["flash"][1] + 16 * MIB
    assert found["flash_block_compiled"][0] == found["flash_block"][0] > found["flash_block_checkpointed"][0]
    assert found["flash_loss"][1] == pytest.approx(2 * 1000 * 32000 * 2, rel=0.01)
    # The weight takes 8 MiB. Adam keeps two states in fp32, LAMB two in the weight's type, and SGD one.
    assert [found["apex_step" + form][0] / MIB for form in ("", "_lamb", "_sgd")] == [32, 16, 8]


def test_pytorchs_own_attention_can_use_the_stand_in_for_version_three(memfit):
    found = measure(memfit, "hopper*")
    assert found["hopper_through_torch"] == pytest.approx(found["hopper"], abs=100)
    assert found["hopper_grouped"][1] < found["hopper"][1]


@pytest.mark.slow
def test_the_stand_in_for_xformers_is_within_a_percent_of_the_real_one(memfit):
    real, stand_in = (
        measure(memfit, "xformers*", python=python_of(name), gpu="a100-80gb")
        for name in ("xformers", "cuda12")
    )
    assert {name: peak for name, (_, peak) in stand_in.items()} == {
        name: pytest.approx(peak, rel=0.01) for name, (_, peak) in real.items()
    }
