"""DeepSeek V3.2's and GLM-5's sparse attention, against transformers and against itself."""

import random
import re
import shutil
from functools import partial

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.deepseek_v32 import modeling_deepseek_v32
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels.cpu.ops import CpuOps
from tests.engine import test_invariance
from tests.engine.models.test_against_transformers import logits_at_every_position, oracle_logits
from tests.support.checkpoints import edit_json, edit_tensors, random_family, save
from tests.support.engines import F32_KERNELS, load, run, segment
from tests.support.indexers import check_attention, check_selection
from tests.support.quantized import write_compressed_tensors, write_fp8

TEXT = random.Random(0).choices(range(300), k=90)
V32 = {"family": "deepseek_v32", "indexer_types": None}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return save(random_family("glm-5"), tmp_path_factory.mktemp("glm"), corpus=None)


def errors(folder, twin=None, kernels="reference"):
    """Each position's largest difference from the logits of transformers, which reads `twin`."""
    oracle = AutoModelForCausalLM.from_pretrained(twin or folder, dtype=torch.float32)
    ours = logits_at_every_position(load(folder, kernels=kernels), TEXT)
    return (ours - oracle_logits(oracle, TEXT)).abs().amax(1)


@pytest.mark.parametrize(
    "config",
    [
        V32,
        V32 | {"index_n_heads": 1, "index_head_dim": 64},
        {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ],
    ids=["v3.2", "many ties", "glm-5"],
)
def test_logits_agree_with_transformers(tmp_path, monkeypatch, config):
    for module in (modeling_deepseek_v32, modeling_glm_moe_dsa):  # Its topk orders ties anyhow.
        stable = partial(module.select_topk_indices, deterministic=True)
        monkeypatch.setattr(module, "select_topk_indices", stable)
    folder = save(random_family("glm-5", **config), tmp_path, corpus=None)
    assert errors(folder).max() < 1e-3
    # At a near tie, keys in f16 may choose another token.
    assert errors(folder, kernels=F32_KERNELS).quantile(0.75) < 0.05


@pytest.mark.parametrize("form", ["FP8", "NVFP4"])
def test_a_quantized_indexer_runs_as_the_weights_that_it_stands_for(tmp_path, form):
    """In FP8, `weights_proj` stays in bf16 though the config does not exclude it."""
    model = random_family("glm-5", hidden_size=64, q_lora_rank=32)
    folder, twin = (save(model, tmp_path / name, corpus=None) for name in ("packed", "twin"))
    if form == "FP8":
        stored = load_file(f"{folder}/model.safetensors")
        weights = {name: each for name, each in stored.items() if re.search(r"\.w(k|q_b)\.", name)}
        values = write_fp8(folder, weights, weight_block_size=(16, 32))
    else:
        groups = {"group": preset_name_to_scheme("NVFP4A16", [r"re:.*indexer\.w"])}
        rounded = write_compressed_tensors(folder, model, groups)
        # The library unpacks to bf16, whose rounding would change the choices.
        read = open_checkpoint(folder).weight
        values = {name: read(name, each.shape, None).float() for name, each in rounded.items()}
        assert all(torch.equal(values[name].bfloat16(), each) for name, each in rounded.items())
    assert len(values) == (2 if form == "FP8" else 3)
    edit_tensors(twin, {name: each.contiguous() for name, each in values.items()})
    assert errors(folder, twin).max() < 1e-3
    engine = load(folder)
    test_invariance.check_trees_in_a_batch(
        engine, random.Random(0), sequences=1, longest=40, most_nodes=4
    )


def test_the_c_kernels_agree_with_the_reference(kernels):
    for top_k in (6, 256):
        check_selection(CpuOps(kernels), torch.float32, top_k, heads=13)
    check_attention(CpuOps(kernels), torch.float32, heads=13, rank=64, rope_dim=16, top_k=70)


def test_a_row_has_the_same_bits_in_any_tree_chunk_or_batch_and_after_a_kept_path(glm):
    engine = load(glm)
    test_invariance.check_trees_in_a_batch(
        engine, random.Random(0), sequences=2, longest=290, most_nodes=30
    )
    test_invariance.test_any_kept_path_continues_as_plain_steps_would(load(glm))


def test_only_a_layer_with_an_indexer_caches_its_keys(glm):
    engine = load(glm)
    assert engine.max_model_len == 512
    assert engine.kv_sizes.context_bytes(32) == 32 * (2 * 48 + 32) * 2


def test_an_indexers_key_that_overflows_reaches_the_logits(glm, tmp_path):
    folder = shutil.copytree(glm, tmp_path / "glm")
    edit_tensors(folder, {"model.layers.0.self_attn.indexer.k_norm.bias": torch.full((32,), 1e6)})
    engine = load(str(folder))
    assert run(engine, segment(engine, 0, 0, [5])).isnan().all()
    assert all(each.isfinite().all() for each in engine.cache.tensors(windowed=False))


def test_the_numerics_id_covers_a_top_k_past_the_context(glm, tmp_path):
    folder, ids = shutil.copytree(glm, tmp_path / "glm"), set()
    for top_k in (2048, 4096):
        edit_json(folder / "config.json", index_topk=top_k)
        ids.add(load(str(folder)).numerics_id)
    assert len(ids) == 2


@pytest.mark.parametrize(
    "change",
    [{"index_topk": 0}, {"index_head_dim": 16}, {"indexer_types": ["shared", "full"]}],
    ids=str,
)
def test_what_the_kernels_cannot_run_is_refused_by_name(glm, tmp_path, change):
    shutil.copy(f"{glm}/config.json", tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(StartupError, match=next(iter(change))):
        load(str(tmp_path), load_format="dummy")
