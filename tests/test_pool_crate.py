"""The memfit-pool crate's CUDA backing on the null GPU, which enforces the driver's rules."""

import json
import subprocess

from conftest import ROOT


def test_cuda_backing_keeps_the_drivers_rules(memfit):
    build = [
        "cargo",
        "test",
        "--no-run",
        "--package",
        "memfit-pool",
        "--test",
        "cuda",
        "--message-format",
        "json",
    ]
    messages = subprocess.run(build, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    (program,) = filter(None, (json.loads(line).get("executable") for line in messages.splitlines()))

    card = ("--gpu", "t4", "--memory", "1GiB", "--overhead", "100MiB")
    result = memfit("dry-run", *card, "--", program, "--ignored", "--nocapture")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 passed" in result.stdout
