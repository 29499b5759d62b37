"""DeepSeek's architecture, against transformers."""

import base64
import json
import random

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import load_tokenizer
from draftwire_engine.layers.latent_attention import _transposed_heads
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight
from tests.engine.models.test_against_transformers import (
    assert_agrees,
    logits_at_every_position,
    oracle_logits,
)
from tests.engine.test_invariance import check_trees_in_a_batch
from tests.support.checkpoints import edit_json, edit_tensors, random_family, save
from tests.support.engines import PLAIN, load, random_tree, run, segment, step_by_step
from tests.support.quantized import write_fp8


def test_queries_from_one_matrix_agree_with_transformers(tmp_path):
    config = {"q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 0.1}
    assert_agrees(save(random_family("deepseek", **config), tmp_path, corpus=None))


def test_kimi_k2_is_deepseek_v3_by_another_name_and_an_mtp_layer_is_left_unread(tmp_path):
    folder = save(random_family("deepseek"), tmp_path, corpus=None)
    [expected] = step_by_step(load(folder), [7])
    edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})
    edit_tensors(folder, {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    assert torch.equal(step_by_step(load(folder), [7])[0], expected)


def test_the_text_model_of_kimi_k25(tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = random_family("deepseek")
    config = AutoConfig.for_model(
        "kimi_k25",
        text_config=text.config.to_dict(),
        vision_config=vision,
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    folder = save(model, tmp_path, corpus=None)
    # In saving, transformers also renames the text model's layers, as it does the vision tower's.
    saved = load_file(tmp_path / "model.safetensors")
    published = {name.replace("model.blocks", "model.layers"): saved[name] for name in saved}
    edit_tensors(folder, dict.fromkeys(saved) | published)
    assert_agrees(folder, AutoModelForImageTextToText)
    renamed = save(model, tmp_path / "renamed", corpus=None, save_original_format=False)
    assert torch.equal(step_by_step(load(renamed), [7])[0], step_by_step(load(folder), [7])[0])


@pytest.mark.parametrize(
    "change", [{"scoring_func": "softmax"}, {"kv_lora_rank": 48}, {"attention_bias": True}]
)
def test_other_arithmetic_is_refused_by_name(tmp_path, change):
    random_family("deepseek").config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(StartupError, match=next(iter(change))):
        load(str(tmp_path), load_format="dummy")


def test_at_full_width_a_row_has_the_same_bits_in_any_pass_and_one_entry_in_the_cache(
    tmp_path, kernels
):
    model = random_family("deepseek", kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64)
    engine = load(
        save(model, tmp_path, corpus=None),
        kernels=kernels,
        kv_cache_memory_bytes=1 << 20,
        max_model_len=64,
    )
    [stack] = engine.cache.stacks
    assert sum(each[0, 0].nbytes for each in stack.tensors) == 32 * 576 * 2
    prompt, tree = list(range(3, 34)), random_tree(random.Random(3), 9, 330)
    logits = run(engine, segment(engine, 0, 0, [5] * 3, PLAIN), segment(engine, 1, 0, prompt, tree))
    path = [tree.token_ids[n - 1] for n in range(1, 10) if tree.ancestor_masks()[-1] >> n & 1]
    assert torch.equal(logits[-1], step_by_step(engine, prompt + path)[-1])


def test_an_fp8_file_runs_as_the_weights_that_transformers_reads_from_it(tmp_path):
    """With DeepSeek's blocks and heads, and every projection quantized, as in its own files."""
    sizes = ("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank")
    sizes += ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    model = random_family(
        "deepseek",
        **dict.fromkeys(sizes, 128),
        **heads,
        qk_rope_head_dim=64,
        initializer_range=0.05,
    )
    folder, twin = (save(model, tmp_path / name, corpus=None) for name in ("fp8", "twin"))
    tensors = load_file(f"{folder}/model.safetensors")
    weights = {name: each for name, each in tensors.items() if "_proj" in name}
    # transformers' quantizer takes only whole blocks, and this one's last is half.
    partial = [name for name in weights if "kv_a_proj" in name]
    weights |= {name: functional.pad(weights[name], (0, 0, 0, 64)) for name in partial}
    values = write_fp8(folder, weights, weight_block_size=(128, 128))
    codes = load_file(f"{folder}/model.safetensors")
    edit_tensors(folder, {name: codes[name][:192] for name in partial})
    edit_tensors(twin, values | {name: values[name][:192] for name in partial})

    token_ids = list(range(1, 40))
    oracle = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    expected = oracle_logits(oracle, token_ids)
    exact = logits_at_every_position(load(folder, kernels="reference"), token_ids)
    assert (exact - expected).abs().max() < 1e-3
    engine = load(folder)  # The C kernels may round activations.
    assert (logits_at_every_position(engine, token_ids) - expected).norm() < 0.1 * expected.norm()
    check_trees_in_a_batch(engine, random.Random(0), sequences=2, longest=40, most_nodes=8)


@pytest.mark.parametrize(("block", "stays_packed"), [(128, True), (1, False)])
def test_transposing_fp8_changes_no_weight(block, stays_packed):
    """With GLM-5's heads, whose 448 outputs straddle the blocks."""
    codes = torch.randn(896, 256).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = torch.rand(896 // block, 2).repeat_interleave(block, 0)
    keys = torch.arange(896).view(2, 448)[:, :192].flatten()
    weight = QuantizedWeight(Code.E4M3, codes, (Factor(scales, 128),))[keys]
    heads = _transposed_heads(weight, 192)
    assert torch.equal(torch.cat([each.float().T for each in heads]), weight.float())
    assert all(isinstance(each, QuantizedWeight) == stays_packed for each in heads)


def test_kimis_tokenizer_is_read_without_its_code(tmp_path):
    words = ["iP", "12", "34", "123", "a漢".encode()[:2], "bc", "ab"]
    tokens = [bytes([i]) for i in range(256)] + [
        w if isinstance(w, bytes) else w.encode() for w in words
    ]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {"265": {"content": "[EOS]", "special": True}},
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(open_checkpoint(str(tmp_path)))
    # A capital, a fourth digit and a Han letter each start a piece. The lower id merges first.
    expected = [*b"iP", 259, *b"4", *"a漢".encode(), *b"a", 261, 265]
    assert tokenizer.encode("iP1234a漢abc[EOS]") == expected
    assert tokenizer.eos_token_id == 265


def test_the_numerics_id_covers_how_rotary_pairs_are_stored(tmp_path):
    folder = save(random_family("deepseek"), tmp_path, corpus=None)
    before = load(folder, kernels="reference").numerics_id
    edit_json(tmp_path / "config.json", rope_interleave=False)
    assert load(folder, kernels="reference").numerics_id != before
