"""The families with experts, and the text models of multimodal checkpoints."""

import random
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from tests.engine.models.test_against_transformers import assert_agrees
from tests.engine.test_invariance import check_trees_in_a_batch
from tests.support.checkpoints import (
    MOE_FAMILIES,
    edit_json,
    edit_tensors,
    random_family,
    randomized,
    save,
)
from tests.support.engines import load, run, segment
from tests.support.workloads import outcome

# A tensor of each, in the name and the shape that its makers' files have.
PUBLISHED = {
    "mixtral": ("block_sparse_moe.experts.5.w2.weight", (72, 40)),
    "qwen3-moe": ("mlp.experts.4.gate_proj.weight", (40, 72)),
    "granite-moe": ("block_sparse_moe.input_linear.weight", (6, 80, 72)),
    "granite4-moe": ("shared_mlp.input_linear.weight", (112, 64)),
    "nemotron-3": ("mixer.experts.4.up_proj.weight", (40, 32)),
    "gpt-oss": ("mlp.experts.gate_up_proj", (6, 72, 80)),
    "glm4-moe": ("mlp.experts.11.down_proj.weight", (72, 40)),
    "minimax-m2": ("block_sparse_moe.e_score_correction_bias", (6,)),
    "deepseek": ("self_attn.kv_b_proj.weight", (160, 32)),
    "gemma4-moe": ("experts.gate_up_proj", (6, 80, 64)),
    "qwen3.5-moe": ("mlp.shared_expert_gate.weight", (1, 72)),
    "qwen3-next": ("mlp.up_proj.weight", (100, 72)),
}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
PIXTRAL = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 72}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 4, 4]}


def tensors_of(folder):
    return load_file(f"{folder}/model.safetensors")


def last_logits(folder, **options):
    engine = load(folder, **options)
    return run(engine, segment(engine, 0, 0, list(range(1, 40))))


def assert_loads_in_either_naming(model, path):
    """A trainer may save the names that transformers has in memory, and not the published ones."""
    published = save(model, path / "published", corpus=None)
    renamed = save(model, path / "renamed", corpus=None, save_original_format=False)
    assert tensors_of(published).keys() != tensors_of(renamed).keys()
    assert torch.equal(last_logits(renamed), last_logits(published))


@pytest.mark.parametrize("family", ["mixtral", "granite-moe", "granite4-moe", "minimax-m2"])
def test_experts_in_the_names_that_transformers_has_in_memory(tmp_path, family):
    assert_loads_in_either_naming(random_family(family), tmp_path)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_it_agrees_with_transformers_and_is_batch_invariant(tmp_path, family):
    folder, (name, shape) = save(random_family(family), tmp_path, corpus=None), PUBLISHED[family]
    prefix = "backbone" if "nemotron" in family else "model"
    assert tensors_of(folder)[f"{prefix}.layers.1.{name}"].shape == shape
    assert_agrees(folder, near_ties=1)
    check_trees_in_a_batch(load(folder), random.Random(2), sequences=2, longest=70, most_nodes=20)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*MOE_FAMILIES, "granite", "ministral3"])
def test_a_prefix_cache_hit_changes_no_logprob(services, tmp_path, family):
    client = services.gateway(services.target(save(random_family(family), tmp_path)))
    options = {"max_tokens": 4, "logprobs": 3, "ignore_eos": True}
    miss, hit = (client.generate(list(range(1, 100)), **options).wait() for _ in range(2))
    assert miss.finish.cached_tokens == 0 < hit.finish.cached_tokens
    assert outcome(hit) == outcome(miss)


@pytest.mark.parametrize("family", ["gemma4-moe", "gpt-oss"])
def test_stacked_experts_may_be_stored_one_by_one_as_quantizers_do(tmp_path, family):
    folder, changes = save(random_family(family), tmp_path, corpus=None), {}
    expected = last_logits(folder)
    for name, stack in tensors_of(folder).items():
        if not (match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)):
            continue
        changes[name], kind = None, "bias" if match[3] else "weight"
        for index, each in enumerate(stack):
            if family == "gpt-oss":
                each = each.t().contiguous()
            halves = (each[::2], each[1::2]) if family == "gpt-oss" else each.chunk(2)
            parts = {"gate": halves[0], "up": halves[1]} if "up" in match[2] else {"down": each}
            changes |= {f"{match[1]}.{index}.{key}_proj.{kind}": parts[key] for key in parts}
    edit_tensors(folder, changes)
    assert changes
    assert torch.equal(last_logits(folder), expected)


def test_the_mtp_layer_of_glm_is_left_unread_and_no_other_tensor(tmp_path):
    folder = save(random_family("glm4-moe"), tmp_path, corpus=None)
    edit_tensors(folder, {"model.layers.2.eh_proj.weight": torch.ones(72, 144)})
    load(folder)
    edit_tensors(folder, {f"model.layers.{i}.enorm.weight": torch.ones(72) for i in (1, 3)})
    with pytest.raises(
        StartupError, match=r"no use for: \S+1\.enorm\.weight, \S+3\.enorm\.weight$"
    ):
        load(folder)


def multimodal(kind, text, tower):
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=tower, tie_word_embeddings=False
    )
    return randomized(AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize("family", ["mistral", "ministral3"])
def test_the_text_model_of_mistral_3(tmp_path, family):
    model = multimodal("mistral3", random_family(family).config, PIXTRAL)
    model.model.language_model.load_state_dict((text := random_family(family)).model.state_dict())
    model.lm_head = text.lm_head
    folder = save(model, tmp_path, corpus=None)
    assert "language_model.model.layers.0.mlp.up_proj.weight" in tensors_of(folder)
    assert_agrees(folder, AutoModelForImageTextToText)
    assert_loads_in_either_naming(model, tmp_path)


@pytest.mark.parametrize(("family", "kind"), [("qwen3", "qwen3_vl"), ("qwen3-moe", "qwen3_vl_moe")])
def test_the_text_model_of_qwen3_vl(tmp_path, family, kind):
    fields = random_family(family).config.to_diff_dict() | {"rope_parameters": MROPE}
    dropped = ("model_type", "layer_types", "sliding_window", "tie_word_embeddings")
    model = multimodal(kind, {key: fields[key] for key in fields if key not in dropped}, QWEN_TOWER)
    folder = save(model, tmp_path, corpus=None)
    assert_agrees(folder, AutoModelForImageTextToText)
    if family == "qwen3-moe":  # Its makers' stacks are transposed, and transformers takes both.
        expected, tensors = last_logits(folder), tensors_of(folder)
        stacks = {name: each for name, each in tensors.items() if ".experts." in name}
        assert [each.ndim for each in stacks.values()] == [3, 3]
        edit_tensors(folder, {name: each.mT.contiguous() for name, each in stacks.items()})
        assert torch.equal(last_logits(folder), expected)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit 10.0"),
        ("mixtral", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("glm4-moe", {"n_group": 5}, "2 of 5 groups of 12 experts"),
        ("glm4-moe", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("qwen3-moe", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(tmp_path, family, changes, named):
    random_family(family).config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=named):
        read_family(open_checkpoint(str(tmp_path)))


@pytest.mark.parametrize("is_nested", [False, True])
def test_fewer_layers_are_the_first_ones(tmp_path, is_nested):
    text = random_family("gemma4-small").config
    (AutoConfig.for_model("gemma4", text_config=text) if is_nested else text).save_pretrained(
        tmp_path
    )
    whole = read_family(open_checkpoint(str(tmp_path))).config
    options = EngineOptions(hf_overrides={"num_hidden_layers": 3})
    cut = read_family(open_checkpoint(str(tmp_path), options)).config
    assert cut == replace(whole, layers=whole.layers[:3])
