"""A checkpoint is data. No code in its Python files or its pickles is run."""

import json
import pickle
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from draftwire.errors import StartupError
from draftwire_draft.drafters import load_drafter
from draftwire_engine.options import EngineOptions
from draftwire_target.startup.loading import TargetOptions, load_target
from tests.support.checkpoints import edit_json, to_pickle
from tests.support.heads import FIXTURES, TARGET
from tests.support.services import HOST

LOADERS = {
    "target": lambda name, options: load_target(TargetOptions(model=name, engine=options)),
    "draft": load_drafter,
    "head": lambda name, options: load_drafter(name, options, target_model=TARGET),
}


class Touch:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return Path.touch, (self._path,)


class Repository:
    """A checkpoint with code that leaves a mark when it runs, and a stand-in for its hub."""

    def __init__(self, source, folder, load):
        self.folder, self._load = Path(shutil.copytree(source, folder / "remote")), load
        self.mark, self._snapshot = folder / "mark", folder / "snapshot"
        self._snapshot.mkdir()
        (self.folder / "custom.py").write_text(f"open({str(self.mark)!r}, 'w')\nclass Own: ...\n")
        (self.folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch(self.mark), 2))
        self.fetched, self.name = set(), str(self.folder)

    def edit(self, filename, **fields):
        edit_json(self.folder / filename, **fields)

    def load(self, **options):
        return self._load(self.name, EngineOptions(**options))

    def snapshot_download(self, name, revision=None, allow_patterns=None):
        assert revision == self._snapshot.name  # The commit that the config came from.
        names = [path.name for path in self.folder.iterdir()]
        for filename in filter_repo_objects(names, allow_patterns=allow_patterns):
            self.hf_hub_download(name, filename)
        return self._snapshot

    def list_repo_files(self, name, revision=None):
        return [path.name for path in self.folder.iterdir()]

    def hf_hub_download(self, name, filename, revision=None):
        if not (self.folder / filename).exists():
            raise EntryNotFoundError(f"no {filename}")
        self.fetched.add(filename)
        return shutil.copy(self.folder / filename, self._snapshot)


@pytest.fixture(params=["target-folder", "target-hub", "draft-hub", "head-hub"])
def repository(request, tiny, tmp_path, monkeypatch):
    kind, place = request.param.split("-")
    source = FIXTURES / "eagle3-speculators" if kind == "head" else tiny
    repository, hosts = Repository(source, tmp_path, LOADERS[kind]), []
    if place == "hub":
        repository.name = "someone/model"
    for name in ("snapshot_download", "list_repo_files", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(repository, name))
    # transformers would fetch code by a way of its own, and would first ask whether it may.
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: hosts.append(host) or [])
    monkeypatch.setattr("builtins.input", lambda _: "y")
    yield repository
    assert not repository.mark.exists()
    assert not set(hosts) - {HOST}  # Gateways of other tests keep looking their workers up.
    assert "custom.py" not in repository.fetched


def test_a_missing_config_is_named(repository):
    (repository.folder / "config.json").unlink()
    with pytest.raises(StartupError, match="config"):
        repository.load()


@pytest.mark.parametrize("writer", ["pickle", "torch"])
def test_a_pickle_that_holds_code_is_refused(repository, writer, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    (repository.folder / "model.safetensors").unlink()
    if writer == "torch":
        torch.save({"fc.weight": Touch(repository.mark)}, repository.folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="never a pickle's code"):
        repository.load()


def test_a_pickle_of_tensors_loads_unless_only_safetensors_are_allowed(repository):
    to_pickle(repository.folder)
    with pytest.raises(StartupError, match="cannot find the weights"):
        repository.load(load_format="safetensors")
    assert "pytorch_model.bin" not in repository.fetched
    assert repository.load()


@pytest.mark.parametrize("name", ["pytorch_model.bin", "../model.safetensors"])
def test_an_index_may_name_only_safetensors_beside_it(repository, name):
    (repository.folder / "model.safetensors").unlink()
    index = repository.folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"model.norm.weight": name}}))
    with pytest.raises(StartupError, match="its index names"):
        repository.load()


def test_a_pickle_under_the_name_of_safetensors_is_refused(repository):
    (repository.folder / "pytorch_model.bin").replace(repository.folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"cannot read model\.safetensors of"):
        repository.load()


@pytest.mark.parametrize("own", ["custom.Own", "someone/else--custom.Own"])
def test_a_known_model_loads_without_the_code_that_it_names(repository, own):
    repository.edit("config.json", auto_map={"AutoConfig": own, "AutoModelForCausalLM": own})
    repository.edit("tokenizer_config.json", auto_map={"AutoTokenizer": [own, own]})
    assert repository.load()
    assert "pytorch_model.bin" not in repository.fetched


def test_a_model_that_needs_its_own_code_is_refused(repository):
    unknown = {"model_type": "own", "speculators_model_type": "own"}
    repository.edit("config.json", auto_map={"AutoConfig": "custom.Own"}, **unknown)
    with pytest.raises(StartupError, match=r"custom code|of type own"):
        repository.load()


def test_a_tokenizer_that_needs_its_own_code_does_not_get_it(repository):
    classes = {"AutoTokenizer": ["custom.Own"] * 2}
    repository.edit("tokenizer_config.json", tokenizer_class="Own", auto_map=classes)
    with suppress(StartupError):  # It may do with tokenizer.json alone. The fixture asserts.
        repository.load()
