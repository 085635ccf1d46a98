"""Tokens and passwords stay out of all that memfit writes."""

import gzip
import json
import os
import sys

import pytest
from conftest import MEMFIT

SECRETS = ["s3cret-value", "hunter2pass", "from-the-environment"]
ARGUMENTS = ["--token", SECRETS[0], f"--store=https://me:{SECRETS[1]}@host/bucket", "--tokenizer", "gpt2"]
ENVIRONMENT = {"WANDB_API_KEY": SECRETS[2]}


def assert_clean(*texts):
    assert all(texts) and not [secret for secret in SECRETS for text in texts if secret in text]


def test_the_report_the_page_and_the_trace_have_none(memfit, tmp_path):
    job = memfit.script("import torch; kept = torch.ones(8).cuda()")
    files = ["--save", "trace", "--html", "page.html"]
    answer = memfit.json("explain", "--gpu", "t4", *files, "--", *job, *ARGUMENTS)
    assert answer["command"][2:] == [
        "--token",
        "***",
        "--store=https://me:***@host/bucket",
        "--tokenizer",
        "gpt2",
    ]
    trace = (tmp_path / "trace").read_bytes()
    unpacked = gzip.decompress(trace[trace.index(b"\x1f\x8b") :]).decode("latin-1")
    assert "--tokenizer" in unpacked
    assert_clean(json.dumps(answer), (tmp_path / "page.html").read_text(), unpacked)


@pytest.mark.quick
def test_a_failed_jobs_output_has_none(memfit):
    job = memfit.script("import os, sys; raise KeyError(sys.argv, os.environ['WANDB_API_KEY'])")
    result = memfit("fit", "--json", "--gpu", "t4", "--", *job, *ARGUMENTS, env=ENVIRONMENT)
    assert result.returncode == 3 and "gpt2" in result.stdout
    assert_clean(result.stdout, result.stderr)
    refused = memfit("fit", "--set", f"missing.yaml:hub.token={SECRETS[0]}", "--", *job)
    assert refused.returncode == 2
    assert_clean(refused.stderr)


@pytest.mark.quick
def test_other_users_can_read_no_argument_of_a_shared_job(memfit):
    job = memfit.script(f"""
        import json, os, pathlib, subprocess
        folder = pathlib.Path(os.environ["MEMFIT_NULL_CARD"])
        files = [*folder.glob("ledger/*"), *folder.glob("memfit-job-*/*")]
        public = [it.read_text("latin-1") for it in files if it.is_file() and it.stat().st_mode & 4]
        top = json.loads(subprocess.check_output([{str(MEMFIT)!r}, "top", "--json"]))
        print(json.dumps(["".join(public), top["devices"][0]["jobs"][0]["command"]]))
    """)
    result = memfit("dry-run", "--gpu", "t4", "--", MEMFIT, "run", "--limit", "1GiB", "--", *job, *ARGUMENTS)
    public, own = json.loads(result.stdout)
    assert f'"{os.path.basename(sys.executable)} job.py"' in public and "gpt2" not in public
    assert own.endswith("--tokenizer gpt2")
    assert_clean(public, own)
