"""The fuzzer's short form: each kind of worker once, on the portable kernels."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.fuzz.instruments import PLANTED_FAULTS
from tests.fuzz.sanitized import command


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux's gcc")
def test_damaged_messages_harm_nothing_and_planted_faults_are_found(tmp_path):
    fuzzer = command(tmp_path, portable_only=True, seed=0, episodes=9, steps=60)
    run = subprocess.run(**fuzzer, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-6000:]
    lines = dict(line.split(": ", 1) for line in run.stdout.splitlines())
    total = json.loads(lines["total"])
    assert total["damaged_and_ran"] > total["damaged"] / 3
    assert total["invalid"] > total["damaged"] / 5
    assert total["bystander"] > 100
    assert {f"planted {fault.__name__}" for fault in PLANTED_FAULTS} <= lines.keys()
