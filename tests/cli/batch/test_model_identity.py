import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from draftwire.errors import StartupError
from draftwire_cli.batch.model_identity import ModelFiles
from draftwire_cli.commands.run_batch import run_batch
from tests.support.checkpoints import edit_json

TENSORS = {"a": np.arange(6, dtype=np.float32), "b": np.ones((2, 2), np.float16)}
TEMPLATE = "{{ messages }}\n{{ tools }}"


def identify(name, *flags):
    words = [str(name), "-i", __file__, "-o", "unused", *map(str, flags)]
    return ModelFiles(run_batch.make_context("run-batch", words).params).identify()


@pytest.fixture
def folder(tmp_path):
    """Written without transformers, whose next version would write other fields."""
    (folder := tmp_path / "model").mkdir()
    save_file(TENSORS, folder / "model.safetensors")
    edit_json(folder / "config.json", torch_dtype="bfloat16", hidden_size=2, rope_theta=100)
    edit_json(folder / "generation_config.json", eos_token_id=1, temperature=0.5, do_sample=True)
    edit_json(folder / "tokenizer.json", model={"vocab": {"a": 0}})
    edit_json(folder / "tokenizer_config.json", eos_token="a", chat_template=TEMPLATE)
    return folder


def test_an_identity_never_changes(folder):
    """Results files hold it. With another, none of them could be continued."""
    assert identify(folder) == {
        "config": "24aa613afafba897",
        "weights": "cd02e53eb585e3da",
        "dtype": "cb440914341bc4b2",
        "tokenizer": "24fc830bcda626b4",
        "chat_template": "db1ca08ef18eba3c",
        "sampling_defaults": "ac29bcb48bd588f5",
        "simulated_acceptance": "b785b6ec423c44e1",
    }
    flags = [
        '--hf-overrides={"rope_scaling": {"factor": 2}}',
        "--generation-config=vllm",
        "-q",
        "int8",
    ]
    assert identify(folder, *flags).items() - identify(folder).items() == {
        ("config", "b7980bd76e8b044c"),
        ("sampling_defaults", "a4b2c7b170e36103"),
        ("weights", "339178c7e5ec107c"),
    }


@pytest.mark.parametrize(
    ("flag", "part"),
    [
        ("--dtype=float16", "dtype"),
        ("--quantization=int4", "weights"),
        ("--load-format=dummy", "weights"),
        ("--hf-overrides.hidden_size=3", "config"),
        ("--chat-template={{ 1 }}", "chat_template"),
        ("--generation-config=vllm", "sampling_defaults"),
        ("--override-generation-config.top_k=3", "sampling_defaults"),
        ("--override-generation-config.max_new_tokens=3", "sampling_defaults"),
        ("--simulate-acceptance=2", "simulated_acceptance"),
        ("--dtype=bfloat16", None),
        ("--quantization=awq", None),
        ("--load-format=safetensors", None),
        ("--hf-overrides.hidden_size=2", None),
        (f"--chat-template={TEMPLATE}", None),
        ('--override-generation-config={"temperature": 0.5, "top_p": 1.0}', None),
    ],
)
def test_a_flag_counts_by_its_effect(folder, flag, part):
    changed = identify(folder, flag).items() - identify(folder).items()
    assert [name for name, _ in changed] == [part] * bool(part)


@pytest.mark.parametrize(
    ("filename", "fields", "part"),
    [
        ("config.json", {"rope_theta": 200}, "config"),
        ("generation_config.json", {"do_sample": False}, "sampling_defaults"),
        ("generation_config.json", {"stop_strings": ["a"]}, "sampling_defaults"),
        ("quantize_config.json", {"sym": False}, "config"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "tokenizer"),
        ("tokenizer_config.json", {"eos_token": "b"}, "tokenizer"),
        ("tokenizer_config.json", {"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_an_edited_file_is_noticed(folder, filename, fields, part):
    before = identify(folder)
    edit_json(folder / filename, **fields)
    assert [name for name, _ in identify(folder).items() - before.items()] == [part]


@pytest.mark.parametrize("filename", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    "flag",
    [
        '--override-generation-config={"suppress_tokens": null}',
        '--override-generation-config={"temperature": 0}',
        "--generation-config=vllm",
    ],
)
def test_a_flag_that_drops_a_setting_of_the_checkpoint_is_noticed(folder, filename, flag):
    (folder / "generation_config.json").unlink()
    edit_json(folder / filename, do_sample=True, suppress_tokens=[3])
    assert identify(folder, flag)["sampling_defaults"] != identify(folder)["sampling_defaults"]


def test_saving_it_again_changes_nothing(folder):
    before = identify(folder)
    (folder / "model.safetensors").unlink()
    for name, tensor in TENSORS.items():
        save_file({name: tensor}, folder / f"{name}.safetensors", {"format": "pt"})
    shards = {name: f"{name}.safetensors" for name in TENSORS}
    edit_json(folder / "model.safetensors.index.json", weight_map=shards)
    config = {"rope_theta": 100, "hidden_size": 2, "dtype": "bfloat16", "_name_or_path": "m"}
    (folder / "config.json").write_text(json.dumps(config, indent=2), newline="\r\n")
    edit_json(folder / "generation_config.json", transformers_version="9.0")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.jinja").write_text(TEMPLATE + "\n", "utf-8-sig", newline="\r\n")
    edit_json(folder / "trainer_state.json", step=1)
    assert identify(folder) == before
    save_file({"a": TENSORS["a"].reshape(2, 3)}, folder / "a.safetensors")
    assert identify(folder)["weights"] != before["weights"]


def test_a_hub_id_and_a_folder_are_one_model(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--me--model", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert identify("me/model") == identify("me/model", "--revision", commit) == identify(folder)


def test_a_gguf_is_its_own_bytes(folder, tmp_path):
    for path in (beside := folder / "m-Q8_0.gguf", alone := tmp_path / "other.gguf"):
        path.write_bytes(b"GGUF1")
    assert identify(beside) == identify(f"{folder}:Q8_0") == identify(alone)
    alone.write_bytes(b"GGUF2")
    assert identify(beside) != identify(alone)


@pytest.mark.parametrize("end", [-1, 20, 0])
def test_a_damaged_file_is_named(folder, end):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(StartupError, match=r"model\.safetensors is cut off"):
        identify(folder)
