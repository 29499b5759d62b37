"""What Nemotron-H and Granite 4 need beyond the checks that every family goes through."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from tests.engine.models.test_against_transformers import assert_agrees
from tests.engine.models.test_families import last_logits, tensors_of
from tests.engine.test_invariance import check_trees_in_a_batch
from tests.support.checkpoints import FULL, edit_json, edit_tensors, random_family, save
from tests.support.engines import load
from tests.support.quantized import projections, write_fp8
from tests.target_service.test_tensor_parallel import spread, verify  # noqa: F401

# With every expert chosen, the C kernels' rounding cannot turn a near tie among them.
ALL_EXPERTS = {"n_routed_experts": 2}


def test_nemotron_as_published_has_an_mtp_layer_and_may_have_no_latent(tmp_path):
    model = random_family("nemotron-3", **ALL_EXPERTS, moe_latent_size=None, use_conv_bias=False)
    folder = save(model, tmp_path, corpus=None)
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in tensors_of(folder)
    edit_tensors(folder, {"mtp.layers.0.eh_proj.weight": torch.ones(72, 144)})
    kinds = ["mamba", "moe", "attention", "moe"]
    edit_json(tmp_path / "config.json", layers_block_type=kinds, time_step_limit=[0.0, 1e38])
    assert_agrees(folder)


def test_nemotron_in_the_names_that_transformers_has_in_memory(tmp_path):
    model = random_family("nemotron-3", **ALL_EXPERTS)
    folder = save(model, tmp_path, corpus=None, save_original_format=False)
    assert "model.layers.1.mixer.experts.up_proj" in tensors_of(folder)
    assert_agrees(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": [FULL, FULL], "position_embedding_type": "rope"},
        {"layer_types": ["mamba", "mamba"], "mamba_n_groups": 2, "use_cache": False},
    ],
    ids=["only attention", "only Mamba"],
)
def test_granite_4_with_one_kind_of_layer(tmp_path, changes):
    assert_agrees(save(random_family("granite4", **changes), tmp_path, corpus=None))


def test_nemotron_may_be_quantized_and_sharded(spread, tmp_path):  # noqa: F811
    sizes = {"hidden_size": 64, "moe_intermediate_size": 48, "head_dim": 16}
    model = random_family("nemotron-3", **sizes, moe_shared_expert_intermediate_size=64)
    plain = save(model, tmp_path / "plain", corpus=None)
    folder = str(shutil.copytree(plain, tmp_path / "quantized"))
    weights = write_fp8(folder, projections(folder), weight_block_size=None)
    edit_tensors(plain, {name: each.contiguous() for name, each in weights.items()})
    expected = last_logits(plain, kernels="reference", dtype="float32")
    sharded = verify(spread(folder, 2, kernels="reference"), 0, 0, list(range(1, 40))).logits
    assert_close(sharded, expected, atol=1e-3, rtol=0)
    assert (last_logits(folder) - expected).norm() < 0.01 * expected.norm()
    check_trees_in_a_batch(load(folder), random.Random(0), sequences=2, longest=50, most_nodes=12)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"time_step_limit": [0.001, 100.0]}, "the time_step_limit 0.001 to 100"),
        ({"use_bias": True}, "a bias in a Mamba layer's projections"),
        ({"mamba_hidden_act": "gelu"}, "the activation gelu in a Mamba layer"),
        ({"mlp_hidden_act": "silu"}, "the activation silu"),
        ({"ssm_state_size": 48}, "a Mamba state of 48 values"),
        ({"mamba_head_dim": 24}, "groups of 2 Mamba heads of 24 values"),
        ({"sliding_window": 8}, "a sliding window in Nemotron-H"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(tmp_path, changes, named):
    random_family("nemotron-h").config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=named):
        read_family(open_checkpoint(str(tmp_path)))


@pytest.mark.parametrize(
    "layers", ['"hybrid_override_pattern": "M-*"', '"layers_block_type": ["mamba", "mlp", "mlp"]']
)
def test_an_override_cuts_the_layers(tmp_path, layers):
    Path(tmp_path, "config.json").write_text(f'{{"model_type": "nemotron_h", {layers}}}')
    checkpoint = open_checkpoint(
        str(tmp_path), EngineOptions(hf_overrides={"num_hidden_layers": 2})
    )
    assert [each.has_mixer for each in read_family(checkpoint).config.layers] == [True, False]
