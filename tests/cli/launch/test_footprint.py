"""What a start imports and keeps in memory."""

import signal
import subprocess
import sys

import pytest
import torch

from draftwire_cli.launch import services
from draftwire_cli.launch.child import Child
from draftwire_cli.launch.lifecycle import PRELOAD
from draftwire_draft.blueprint import draft_blueprint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from tests.support.checkpoints import FAMILIES, MOE_FAMILIES, random_family
from tests.support.gguf_files import write
from tests.support.heads import FIXTURES, SAVED_HEADS, TARGET

pytestmark = pytest.mark.slow

AS_A_WORKER = """
import sys
from draftwire_cli.main import main
from draftwire_draft.auto import EngineOptions, probe_target

gguf, target, heads, *folders = sys.argv[1:]
probe_target(gguf, EngineOptions())
assert not sys.modules.keys() & {"torch", "transformers", "rich"}

from draftwire_cli.launch.footprint import import_transformers_without_torch
import_transformers_without_torch()
from draftwire_target.startup.loading import open_checkpoint, read_family

for folder in folders:
    print(read_family(open_checkpoint(folder)).config)

from draftwire_draft.blueprint import draft_blueprint

for head in heads.split(","):
    print(draft_blueprint(head, open_checkpoint(target), EngineOptions()).config)
assert "sympy" not in sys.modules
"""


def test_a_target_that_never_gets_its_flags_ends_quietly_with_its_parent(capfd):
    target = Child(services.target, None, {}, {PRELOAD: "target"})
    report, _ = target.process.communicate(timeout=120)
    assert (target.process.returncode, report, capfd.readouterr().err) == (-signal.SIGINT, b"", "")


def test_every_family_and_head_has_the_same_config_if_transformers_lacks_torch(tmp_path):
    folders = [str(tmp_path / name) for name in FAMILIES | MOE_FAMILIES]
    for name, folder in zip(FAMILIES | MOE_FAMILIES, folders, strict=True):
        config = random_family(name).config
        config.dtype = "bfloat16"
        config.save_pretrained(folder)
    embedding = torch.zeros(4, 32).numpy(), None
    gguf = write(
        tmp_path / "m.gguf", {"general.architecture": "llama"}, {"token_embd.weight": embedding}
    )
    heads = [str(FIXTURES / name) for name in SAVED_HEADS]
    command = [sys.executable, "-c", AS_A_WORKER, gguf, TARGET, ",".join(heads), *folders]
    worker = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert worker.returncode == 0, worker.stderr
    assert "PyTorch" not in worker.stderr
    expected = [str(read_family(open_checkpoint(each)).config) for each in folders]
    target = open_checkpoint(TARGET)
    expected += [str(draft_blueprint(each, target, EngineOptions()).config) for each in heads]
    assert worker.stdout.splitlines() == expected
