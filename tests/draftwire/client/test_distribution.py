"""The client's own distribution, which .ci/run installs alone in the environment CLIENT_VENV."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support.processes import ROOT

VENV = os.getenv("CLIENT_VENV", "")
installed = pytest.mark.skipif(not VENV, reason="needs CLIENT_VENV")


def run(source):
    command = [f"{VENV}/bin/python", "-I", "-X", "utf8", "-c", source]
    return subprocess.run(command, capture_output=True)


def test_neither_distribution_asks_a_registry_for_the_other():
    for folder in (ROOT, ROOT / "client"):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        assert not [each for each in project["dependencies"] if each.startswith("draftwire")]


@installed
def test_it_takes_under_50_mb():
    assert sum(each.lstat().st_size for each in Path(VENV).rglob("*")) < 50_000_000


@installed
def test_it_streams(plain):
    done = run(f"""
from draftwire import *
with Client({plain.address!r}) as client:
    for chunk in client.generate([{{"role": "user", "content": "fox"}}], max_tokens=20):
        print(chunk.text, end="")
""")
    expected = plain.generate([{"role": "user", "content": "fox"}], max_tokens=20).wait()
    assert (done.stdout.decode(), done.stderr) == (expected.text, b"")


@installed
@pytest.mark.parametrize("source", ["from draftwire import LLM", "import draftwire; draftwire.LLM"])
def test_llm_says_that_it_needs_the_server(source):
    assert b"ImportError: draftwire.LLM runs a model" in run(source).stderr
