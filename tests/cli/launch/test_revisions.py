"""Revisions, through the hub's own client on a cache that holds two commits of each model."""

import os
import shutil
import subprocess
import sys

import huggingface_hub.constants
import pytest
import torch
from tokenizers import Tokenizer, models

from draftwire.errors import StartupError
from draftwire_cli.launch.revisions import remember_revision
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.options import EngineOptions
from tests.support.checkpoints import edit_tensors
from tests.support.engines import load
from tests.support.heads import FIXTURES, TARGET
from tests.support.services import eventually

OLD, NEW = "1" * 40, "2" * 40


def publish(cache, name, source, ref, commit):
    repository = cache / f"models--someone--{name}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / ref).write_text(commit)
    return shutil.copytree(source, repository / "snapshots" / commit)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_a_revision_chooses_the_weights_and_so_the_numerics_id(cache):
    publish(cache, "model", TARGET, "v1", OLD)
    edit_tensors(
        publish(cache, "model", TARGET, "main", NEW), {"model.norm.weight": torch.ones(32)}
    )

    def numerics_id(revision):
        options = EngineOptions(revision=revision)
        return Engine(open_checkpoint("someone/model", options), options).numerics_id

    assert numerics_id("v1") == numerics_id(OLD) == load(TARGET).numerics_id != numerics_id(None)
    with pytest.raises(StartupError, match="revision v9"):
        numerics_id("v9")


def test_a_revision_file_outlasts_a_moved_branch_but_not_other_arguments(cache):
    file = cache / "revision"
    publish(cache, "model", TARGET, "main", OLD)
    assert remember_revision("someone/model", None, file) == OLD
    publish(cache, "model", TARGET, "main", NEW)
    assert remember_revision("someone/model", None, file) == OLD
    assert remember_revision("someone/model", "main", file) == NEW
    file.write_text('["someone/mo')
    assert remember_revision("someone/model", None, file) == NEW


def test_a_folder_has_no_revision():
    with pytest.raises(StartupError, match="is a folder, so it has no revision v1"):
        open_checkpoint(TARGET, EngineOptions(revision="v1"))


@pytest.mark.slow
def test_each_revision_reaches_its_own_model(cache):
    """Neither model has a main branch, or the other's tag."""
    target = publish(cache, "model", TARGET, "v1", OLD)
    Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, "w0")).save(
        str(target / "tokenizer.json")
    )
    (target / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    publish(cache, "head", FIXTURES / "eagle3-specforge", "v2", NEW)
    words = "run someone/model w1 --revision v1 --draft someone/head --draft-revision v2"
    result = subprocess.run(
        [sys.executable, "-m", "draftwire_cli", *words.split(), "--max-tokens=2"],
        env=os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "drafter: someone/head" in result.stderr


@pytest.mark.slow
def test_restarted_workers_load_the_commits_that_they_first_resolved(
    start, cache, tiny, tiny_draft
):
    publish(cache, "model", tiny, "main", OLD)
    publish(cache, "draft", tiny_draft, "main", OLD)
    serve = start(
        *("serve", "someone/model", "--draft=someone/draft", "--port=0", "--grpc-port=0"),
        env={"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"},
    )
    assert serve.address
    for name in ("model", "draft"):  # A worker that followed main could not load.
        (publish(cache, name, tiny, "main", NEW) / "model.safetensors").unlink()
    for name, child in serve.children().items():
        if name != "gateway":
            child.kill()
    eventually(lambda: serve.log.count("is serving again") == 2 or "status 1" in serve.log, 200)
    assert "status 1" not in serve.log
