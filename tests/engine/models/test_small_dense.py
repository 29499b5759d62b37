"""What SmolLM3, Gemma 3 and Phi-3 need beyond the checks that every family goes through."""

import random
import shutil

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from tests.engine.models.test_against_transformers import (
    TOWER,
    YARN_ROPE,
    assert_agrees,
    logits_at_every_position,
    oracle_logits,
)
from tests.engine.models.test_families import (
    assert_loads_in_either_naming,
    last_logits,
    multimodal,
    tensors_of,
)
from tests.engine.quantization.test_quantized_formats import AWQ, GPTQ, SIZES
from tests.engine.test_invariance import check_trees_in_a_batch
from tests.support.checkpoints import edit_json, edit_tensors, random_family, save
from tests.support.engines import load
from tests.support.quantized import projections, write_fp8, write_integers
from tests.target_service.test_tensor_parallel import spread, verify  # noqa: F401


def test_yarn_lengthens_smollm3_and_leaves_its_nope_layers_alone(tmp_path):
    model = random_family("smollm3", rope_parameters=YARN_ROPE, max_position_embeddings=256)
    assert_agrees(folder := save(model, tmp_path, corpus=None))
    assert load(folder).max_model_len == 512


def test_gemma_3_caps_its_logits(tmp_path):
    assert_agrees(save(random_family("gemma3", final_logit_softcapping=2.0), tmp_path, corpus=None))


def test_the_text_model_of_gemma_3(tmp_path):
    text = random_family("gemma3")
    tower = TOWER | {"intermediate_size": 16, "image_size": 32, "patch_size": 2}
    model = multimodal("gemma3", text.config, tower)
    model.model.language_model.load_state_dict(text.model.state_dict())
    folder = save(model, tmp_path, corpus=None)
    assert "language_model.model.layers.0.mlp.up_proj.weight" in tensors_of(folder)
    assert_agrees(folder, AutoModelForImageTextToText)
    assert_loads_in_either_naming(model, tmp_path)


def test_the_context_chooses_long_ropes_factors_and_the_numerics_id(tmp_path):
    model = random_family("phi4-mini", original_max_position_embeddings=64)
    folder = save(model, tmp_path, corpus=None)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    default, short, long, longest = (
        load(folder, kernels="reference", max_model_len=each) for each in (None, 64, 65, 512)
    )
    assert default.max_model_len == 64
    assert default.numerics_id == short.numerics_id != long.numerics_id == longest.numerics_id
    # transformers takes the long factors for all of a text that is past the original context.
    for engine, length in ((default, 64), (longest, 150)):
        token_ids = list(range(length))
        ours = logits_at_every_position(engine, token_ids)
        assert_close(ours, oracle_logits(oracle, token_ids), atol=1e-3, rtol=0)
    engine = load(folder, max_model_len=512)
    check_trees_in_a_batch(engine, random.Random(2), sequences=3, longest=120, most_nodes=20)


@pytest.mark.parametrize("config", [AWQ, GPTQ | {"desc_act": True}, None], ids=str)
def test_phis_fused_modules_may_be_quantized_and_sharded(spread, tmp_path, config):  # noqa: F811
    model = random_family("phi3", **SIZES, num_hidden_layers=1)
    plain = save(model, tmp_path / "plain", corpus=None)
    folder = str(shutil.copytree(plain, tmp_path / "quantized"))
    if config:
        weights = write_integers(folder, **config)
    else:
        weights = write_fp8(folder, projections(folder), weight_block_size=(128, 128))
    assert any("qkv_proj" in name for name in weights)
    edit_tensors(plain, {name: each.contiguous() for name, each in weights.items()})
    expected = last_logits(plain, kernels="reference", dtype="float32")
    assert_close(last_logits(folder, kernels="reference"), expected, atol=1e-3, rtol=0)
    sharded = verify(spread(folder, 2, kernels="reference"), 0, 0, list(range(1, 40))).logits
    assert_close(sharded, expected, atol=1e-3, rtol=0)
    assert (last_logits(folder) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_logit_softcapping": 50.0}, "uses attn_logit_softcapping, which"),
        ({"use_bidirectional_attention": True}, "uses bidirectional attention"),
        ({"architectures": ["OlmoForCausalLM"]}, "OlmoForCausalLM, .* lacks a model family$"),
        ({"architectures": ["JambaForCausalLM"], "mamba_dt_rank": 4}, "lacks Mamba-1 layers$"),
        (
            {"architectures": ["Mamba2ForCausalLM"], "time_step_rank": 4, "n_groups": 8},
            "a model family$",
        ),
        ({"architectures": ["MiMoV2ForCausalLM"], "attention_chunk_size": 9}, "a model family$"),
        (
            {"architectures": ["DeepseekV4ForCausalLM"], "compress_ratios": [4], "hc_mult": 4},
            "lacks compressed attention and hyper-connections$",
        ),
        ({"architectures": ["BertModel"]}, "BertModel, which is no causal language model"),
    ],
)
def test_a_refusal_names_what_is_missing(tmp_path, changes, message):
    random_family("gemma3").config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        read_family(open_checkpoint(str(tmp_path)))
