"""Models that transformers lacks, each against a model of transformers that computes the same."""

import pytest
import torch
from torch.testing import assert_close

from draftwire.errors import StartupError
from tests.engine.models.test_against_transformers import logits_at_every_position, oracle_logits
from tests.engine.models.test_families import tensors_of
from tests.support.checkpoints import edit_json, edit_tensors, random_llama, random_model, save
from tests.support.engines import load

TOKEN_IDS = list(range(1, 50))


def assert_computes(folder, model):
    logits = logits_at_every_position(load(folder, kernels="reference"), TOKEN_IDS)
    assert_close(logits, oracle_logits(model.float(), TOKEN_IDS), atol=1e-3, rtol=0)


def test_mimo_is_a_qwen2_with_an_mtp_layer(tmp_path):
    folder = save(model := random_model("qwen2"), tmp_path, corpus=None, dtype=torch.float32)
    edit_tensors(folder, {"model.mtp_layers.0.input_proj.weight": torch.ones(72, 144)})
    edit_json(tmp_path / "config.json", model_type="mimo", architectures=["MiMoForCausalLM"])
    assert_computes(folder, model)


def test_decilm_is_a_llama_with_zeros_for_what_it_lacks(tmp_path):
    model = random_llama(intermediate_size=512)
    model.model.layers[1].self_attn.o_proj.weight.zero_()
    model.model.layers[1].mlp.down_proj.weight[:, 256:] = 0
    folder = save(model, tmp_path, corpus=None, dtype=torch.float32)
    last = {name: each for name, each in tensors_of(folder).items() if ".1." in name}
    cut = {name: each[:256, :256] for name, each in last.items() if ".mlp." in name}
    edit_tensors(folder, {name: x.contiguous() for name, x in cut.items()})
    edit_tensors(folder, {name: None for name in last if "self_attn" in name or "input_" in name})
    blocks = [
        {"attention": {"n_heads_in_group": 3, "no_op": False}, "ffn": {"ffn_mult": 5.5}},
        {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"ffn_mult": 1.0}},
    ]
    names = {"model_type": "nemotron-nas", "architectures": ["DeciLMForCausalLM"]}
    sizes = dict.fromkeys(("intermediate_size", "num_key_value_heads"))
    edit_json(tmp_path / "config.json", **names, **sizes, block_configs=blocks)
    assert_computes(folder, model)

    blocks[0]["attention"]["window_length"] = 8
    edit_json(tmp_path / "config.json", block_configs=blocks)
    with pytest.raises(StartupError, match="window_length in a block's attention"):
        load(folder)
