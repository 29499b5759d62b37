"""PEFT's folders: their logprobs against PEFT's own, and what is refused."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from draftwire.errors import StartupError
from draftwire_engine.batch import NO_SLOT
from draftwire_engine.checkpoint import hub
from draftwire_engine.lora import adapter as adapter_module
from draftwire_engine.lora.config import Base, find_base
from tests.support import gguf_files
from tests.support.adapters import HYBRID_MODULES, prompt_logits, save_adapter
from tests.support.checkpoints import (
    edit_json,
    edit_tensors,
    random_family,
    random_llama,
    randomized,
    save,
)
from tests.support.engines import F32_KERNELS, load

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
TABLES = ["embed_tokens", "lm_head"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]


def assert_agrees(base, folder, expected, tolerance=0.002, **options):
    engine = load(base, **{"enable_lora": True, "kernels": "reference"} | options)
    engine.set_adapter(0, engine.read_adapter(folder))
    plain, adapted = (prompt_logits(engine, slot).log_softmax(1) for slot in (NO_SLOT, 0))
    assert (adapted - expected).abs().mean() < tolerance
    assert (plain - expected).abs().mean() > 0.2


def saved_in_f32(model, folder):
    """Casting the model to bf16 would also round its rotary buffers."""
    return model, save(model, folder, corpus=None, dtype=torch.float32)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved_in_f32(random_llama(), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def engine(llama):
    return load(llama[1], enable_lora=True)


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    return save_adapter(llama[0], tmp_path_factory.mktemp("adapter"))[0]


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "adapter"))


@pytest.mark.parametrize(
    "settings",
    [
        {"safe_serialization": False, "lora_alpha": 6},
        {"use_rslora": True, "r": 16, "target_modules": ["v_proj", "up_proj"]},
        {
            "rank_pattern": {"k_proj": 1, r"layers\.1\..*": 7, "up_proj": 9},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 11, "o_proj": 2.5},
        },
        {"target_modules": [*TABLES, "q_proj"], "rank_pattern": {"lm_head": 9}},
        {"layers_to_transform": [1], "target_modules": ["q_proj", "down_proj"], "lora_alpha": 16},
    ],
)
def test_logprobs_are_pefts(llama, tmp_path, settings):
    adapter = save_adapter(llama[0], tmp_path, **settings)
    assert_agrees(llama[1], *adapter)
    assert_agrees(llama[1], *adapter, tolerance=0.01, kernels=F32_KERNELS)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("phi3", "all-linear"),
        ("granite", "all-linear"),
        ("qwen3.5", "all-linear"),
        ("gemma4-small", "all-linear"),
        ("gemma4-large", "all-linear"),
        ("qwen3-next", HYBRID_MODULES),
        ("deepseek", LATENT),
    ],
)
def test_every_kind_of_linear_layer_takes_an_adapter(tmp_path, family, modules):
    model, base = saved_in_f32(random_family(family), tmp_path / "base")
    assert_agrees(base, *save_adapter(model, tmp_path / "adapter", target_modules=modules))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {"target_modules": ["embed_tokens"]}),
        (
            "gemma3",
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "lora_alpha": 0.2},
        ),
        ("gemma3", {"target_modules": ["lm_head"]}),
        ("granite", {"target_modules": TABLES}),
    ],
)
def test_tied_and_scaled_tables_take_adapters(tmp_path, family, settings):
    model, base = saved_in_f32(random_family(family, tie_word_embeddings=True), tmp_path / "base")
    assert_agrees(base, *save_adapter(model, tmp_path / "adapter", **settings), tolerance=0.01)


def test_a_saved_table_must_be_the_bases(llama, tmp_path):
    folder, _ = save_adapter(llama[0], tmp_path, target_modules=TABLES)
    base = shutil.copytree(llama[1], tmp_path / "base")
    engine = load(str(base), enable_lora=True, quantization="int4")
    name, digest = "base_model.model.lm_head.base_layer.weight", engine.read_adapter(folder).digest
    table = load_file(tmp_path / WEIGHTS)[name]
    for copy in (table.half(), table.bfloat16(), None):
        edit_tensors(folder, {name: copy}, WEIGHTS)
        assert engine.read_adapter(folder).digest == digest
    new_token = table.index_fill(0, torch.tensor(329), 0.01)
    for copy, cause in ((new_token, "differs from the base's"), (table[:-1], "has shape")):
        edit_tensors(folder, {name: copy}, WEIGHTS)
        with pytest.raises(StartupError, match=f"{name} {cause}.*merge"):
            engine.read_adapter(folder)
    shutil.rmtree(base)
    with pytest.raises(StartupError, match="is gone; save it with save_embedding_layers=False"):
        engine.read_adapter(folder)


def test_an_adapter_of_a_multimodal_model_may_cover_its_vision_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=random_family("gemma3").config.to_dict(),
        vision_config=tower | {"num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    )
    model = randomized(AutoModelForImageTextToText.from_config(config))
    model, base = saved_in_f32(model, tmp_path / "base")
    folder, expected = save_adapter(model, tmp_path / "adapter", lora_alpha=16)
    assert any("vision_tower" in name for name in load_file(f"{folder}/{WEIGHTS}"))
    assert_agrees(base, folder, expected, tolerance=0.01)


def test_a_quantized_gguf_with_permuted_rows_takes_an_adapter(tmp_path):
    model = random_llama(**gguf_files.SIZES)
    base = gguf_files.write(tmp_path / "base.gguf", *gguf_files.convert(model, "llama"))
    modules = [*TABLES, "q_proj", "k_proj", "up_proj"]
    assert_agrees(base, *save_adapter(model, tmp_path / "adapter", target_modules=modules))


def test_a_barely_trained_adapter_is_not_rounded_away(llama, tmp_path):
    folder, expected = save_adapter(llama[0], tmp_path)
    tensors = load_file(f"{folder}/{WEIGHTS}")
    edit_tensors(folder, {k: x * 1e-9 for k, x in tensors.items() if "lora_B" in k}, WEIGHTS)
    edit_json(tmp_path / "adapter_config.json", lora_alpha=4e9)
    assert_agrees(llama[1], folder, expected)


def test_the_digest_follows_the_contents_and_not_the_files(llama, engine, saved, folder, tmp_path):
    def digest(name):
        return engine.read_adapter(str(name)).digest

    config, first = folder / "adapter_config.json", digest(saved)
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert digest(folder) == first
    assert digest(save_adapter(llama[0], tmp_path / "bin", safe_serialization=False)[0]) == first
    assert first != digest(save_adapter(llama[0], tmp_path / "alpha", lora_alpha=5)[0])
    assert first != digest(save_adapter(llama[0], tmp_path / "seed", seed=1)[0])
    assert engine.numerics_id == load(llama[1]).numerics_id
    wider = load(llama[1], enable_lora=True, max_loras=3, max_lora_rank=40)
    assert wider.lora.kernel_digest == engine.lora.kernel_digest


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"target_modules": ["q_proj"]}, "down_proj, which target_modules does not name"),
        ({"r": 17}, "rank 17, above --max-lora-rank 16"),
        ({"r": 8}, "has shape (4, 100)"),
        ({"r": "4"}, "r is '4'"),
        ({"lora_alpha": float("nan")}, "lora_alpha is nan"),
        ({"lora_alpha": 1e60}, "overflow"),
        ({"rank_pattern": {"(": 4}}, "missing )"),
        ({"alpha_pattern": [1]}, "alpha_pattern"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(engine, folder, settings, cause):
    edit_json(folder / "adapter_config.json", **settings)
    with pytest.raises(StartupError, match=re.escape(cause)):
        engine.read_adapter(str(folder))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{Q}.lora_A.weight": torch.full((4, 72), torch.nan)}, "lora_A.weight holds NaN"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 72, dtype=torch.int8)}, "stored as int8"),
        ({f"{Q}.lora_B.weight": None}, "q_proj has no lora_B"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(1)}, "takes .*lora_magnitude_vector"),
        ({f"{Q.replace('0', '2')}.lora_A.weight": torch.ones(1)}, "takes .*layers.2"),
        ({"base_model.model.model.norm.weight": torch.ones(72)}, "takes .*model.norm"),
        ({f"{Q}.lora_A.weight": torch.zeros(4, 72)}, "half written"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(engine, folder, tensors, cause):
    edit_tensors(folder, tensors, WEIGHTS)
    with pytest.raises(StartupError, match=cause):
        engine.read_adapter(str(folder))


def test_missing_empty_and_half_written_files_are_refused(llama, engine, folder):
    def refusal():
        with pytest.raises(StartupError) as raised:
            engine.read_adapter(str(folder))
        return str(raised.value)

    whole = (folder / WEIGHTS).read_bytes()
    edit_tensors(folder, dict.fromkeys(load_file(folder / WEIGHTS)), WEIGHTS)
    assert "no tensors" in refusal()
    (folder / WEIGHTS).write_bytes(whole[:-9])
    assert "cut off" in refusal()
    (folder / WEIGHTS).write_bytes(whole[: -len(whole) // 4].ljust(len(whole), b"\0"))
    assert "half written" in refusal()
    (folder / WEIGHTS).write_bytes(whole[:-9000] + bytes(1000) + whole[-8000:])
    assert "half written" in refusal()
    (folder / WEIGHTS).unlink()
    assert f"has no {WEIGHTS}" in refusal()
    (folder / "adapter_config.json").write_text('{"r":')
    assert "cannot read adapter_config.json" in refusal()
    with pytest.raises(StartupError, match="--enable-lora"):
        load(llama[1]).read_adapter(str(folder))


@pytest.mark.parametrize("init", [True, "mica"])
def test_the_zeros_of_a_new_adapter_are_no_gap(llama, engine, tmp_path, init):
    modules = [*TABLES, "q_proj"]
    folder, _ = save_adapter(llama[0], tmp_path, target_modules=modules, init_lora_weights=init)
    assert len(engine.read_adapter(folder).modules) == 4


def test_a_block_diagonal_adapter_has_no_gap(llama, tmp_path):
    """Converters make such a B when they fuse the adapters of several projections."""
    folder, _ = save_adapter(llama[0], tmp_path, r=64, target_modules=["q_proj"])
    b = load_file(tmp_path / WEIGHTS)[name := f"{Q}.lora_B.weight"]
    edit_tensors(folder, {name: torch.block_diag(b[:20, :32], b[20:, 32:])}, WEIGHTS)
    assert load(llama[1], enable_lora=True, max_lora_rank=64).read_adapter(folder).rank == 64


def test_a_module_may_be_removed_but_not_be_named_by_a_newer_config(engine, folder):
    removed = dict.fromkeys(name for name in load_file(folder / WEIGHTS) if "q_proj" in name)
    edit_tensors(folder, removed, WEIGHTS)
    for each in folder.iterdir():  # An image or an archive may give all its files one time.
        os.utime(each, (1, 1))
    assert len(engine.read_adapter(str(folder)).modules) == 12
    os.utime(folder / WEIGHTS, (0, 0))
    with pytest.raises(StartupError, match=r"names .*q_proj, which the older weights lack"):
        engine.read_adapter(str(folder))


@pytest.mark.parametrize("rewritten", [WEIGHTS, "adapter_config.json"])
def test_an_untrained_adapter_loads_but_not_while_it_is_rewritten(
    engine, folder, monkeypatch, rewritten
):
    tensors = load_file(folder / WEIGHTS)
    edit_tensors(folder, {k: x * 0 for k, x in tensors.items() if "lora_B" in k}, WEIGHTS)
    assert engine.read_adapter(str(folder)).rank == 4
    monkeypatch.setattr(
        adapter_module, "_check_pair", lambda *_: os.utime(folder / rewritten, (1, 1))
    )
    with pytest.raises(StartupError, match="changed while it was being read"):
        engine.read_adapter(str(folder))


def test_an_adapter_names_its_base_without_torch(llama, folder):
    names = {"base_model_name_or_path": "org/base", "revision": "v2", "rank_pattern": {"x": 32}}
    edit_json(folder / "adapter_config.json", **names)
    assert find_base(str(folder)) == Base("org/base", "v2", 32)
    assert find_base(llama[1]) is None
    code = "import sys, draftwire_engine.lora.config; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_adapter_comes_from_the_hubs_cache(engine, saved, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--org--adapter", "a" * 40
    shutil.copytree(saved, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with hub.offline():
        assert engine.read_adapter("org/adapter").digest == engine.read_adapter(saved).digest
        assert find_base("org/other") is None
