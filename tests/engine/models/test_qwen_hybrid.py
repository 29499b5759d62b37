"""Qwen3.5's and Qwen3-Next's checkpoints. The tests of every family have their plain forms."""

import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.kv_cache.sizes import KvSizes
from draftwire_engine.kv_layouts.delta_net import DeltaShape
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.models import read_family
from draftwire_engine.parallel.shards import Shard
from draftwire_engine.quantization.online import quantize_to_int8
from tests.engine.models.test_against_transformers import (
    assert_agrees,
    logits_at_every_position,
    oracle_logits,
)
from tests.engine.test_invariance import check_trees_in_a_batch
from tests.support.checkpoints import HYBRID, edit_json, edit_tensors, random_family, save
from tests.support.engines import F32_KERNELS, load
from tests.target_service import test_tensor_parallel

TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 1]}

spread = test_tensor_parallel.spread


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3.5", "qwen3_5"), ("qwen3.5-moe", "qwen3_5_moe")]
)
def test_a_published_checkpoint_has_a_vision_tower_and_an_mtp_layer(tmp_path, family, kind):
    changes = {"rope_parameters": dict(MROPE), "linear_value_head_dim": 64}
    # With every expert chosen, the C kernels' rounding cannot turn a near tie among them.
    text = random_family(family, **changes, num_experts=2)
    config = AutoConfig.for_model(kind, text_config=text.config.to_dict(), vision_config=TOWER)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    # The makers' files of the MoE stack the experts, as transformers does in memory.
    folder = save(model, tmp_path, corpus=None, save_original_format=False)
    edit_tensors(folder, {"mtp.fc.weight": torch.ones(72, 144)})
    names = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.linear_attn.in_proj_qkv.weight" in names
    assert_agrees(folder, AutoModelForImageTextToText)


def test_a_text_model_may_keep_the_names_that_it_had_in_its_wrapper(tmp_path):
    folder = save(random_family("qwen3.5", tie_word_embeddings=True), tmp_path, corpus=None)
    tensors = load_file(tmp_path / "model.safetensors")
    wrapped = {name.replace("model.", "model.language_model."): tensors[name] for name in tensors}
    edit_tensors(folder, dict.fromkeys(tensors) | wrapped)
    assert_agrees(folder)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next"])
def test_quantized_projections_are_regrouped_with_their_scales(tmp_path, family):
    model = random_family(family, **{"num_experts": 0} if family == "qwen3-next" else {})
    folder, token_ids = save(model, tmp_path, corpus=None), list(range(1, 50))
    for weight in model.float().parameters():
        if weight.ndim == 2:
            weight.copy_(quantize_to_int8(weight.bfloat16()).float())
    engine = load(folder, kernels="reference", quantization="int8")
    logits = logits_at_every_position(engine, token_ids)
    assert (logits - oracle_logits(model, token_ids)).abs().max() < 1e-3
    engine = load(folder, quantization="int8")
    check_trees_in_a_batch(engine, random.Random(0), sequences=2, longest=50, most_nodes=12)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attn_output_gate": False}, "attn_output_gate false"),
        ({"output_gate_type": "sigmoid"}, "the output_gate_type sigmoid"),
        ({"hidden_act": "gelu_new"}, "gelu_new in a gated delta net"),
        ({"linear_num_value_heads": 3}, "3 linear value heads over 2 key heads"),
        ({"linear_key_head_dim": 48}, "linear attention heads of 48 values"),
        ({"linear_conv_kernel_dim": 9}, "a convolution over 9 tokens"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(tmp_path, changes, named):
    AutoConfig.for_model("qwen3_5_text", **HYBRID).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=named):
        read_family(open_checkpoint(str(tmp_path)))


def test_ranks_must_divide_the_heads():
    with pytest.raises(StartupError, match="size 6 does not fit 48 linear value heads over 16"):
        DeltaShape(16, 48, 128, 128, 4).sharded(Shard(0, 6))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next"])
def test_two_ranks_may_share_a_key_head(spread, tmp_path, family):
    folder = save(random_family(family, linear_num_key_heads=1), tmp_path, corpus=None)
    # In f32: a first query that is nearly orthogonal to its key magnifies the key's rounding.
    in_f32 = spread(folder, 2, kernels="reference")
    test_tensor_parallel.assert_agrees_with_transformers(in_f32, folder)
    test_tensor_parallel.assert_a_tree_in_a_batch_equals_plain_steps(spread(folder, 2), nodes=3)


def test_a_longer_sequence_needs_more_only_for_its_attention_layers():
    layouts = 18 * [DeltaShape(16, 16, 128, 128, 4)] + 6 * [KvShape(2, 256)]  # Qwen3.5-2B's.
    sizes = KvSizes.of(layouts, CpuOps(F32_KERNELS), pass_rows=2048)
    assert sizes.context_bytes(32768) - sizes.context_bytes(1024) == (32768 - 1024) * 12288
    assert sizes.window.sequence_pages * sizes.window_bytes < 62e6
