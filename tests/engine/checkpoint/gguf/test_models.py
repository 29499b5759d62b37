"""GGUF models against transformers, which is given the same weights."""

from itertools import cycle

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from draftwire.errors import StartupError
from draftwire.tree import TokenTree
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.shards import Span
from tests.support.checkpoints import random_family, random_llama, save
from tests.support.engines import F32_KERNELS, load, run, segment
from tests.support.gguf_files import SIZES, convert, write

PROMPT = list(range(5, 330, 9))


def assert_agrees(model, path, **options):
    options = EngineOptions(kernels="reference", **options)
    engine = Engine(open_checkpoint(path, options), options)
    chain = TokenTree.chain(PROMPT[1:], [1] * len(PROMPT[1:]))
    ours = run(engine, segment(engine, 0, 0, PROMPT[:1], chain))
    assert (ours - model(torch.tensor([PROMPT])).logits[0]).abs().max() < 2e-3


def floats(values):
    return np.asarray(values, np.float32), Type.F32


def with_keys(keys, own):
    return keys | {f"{keys['general.architecture']}.{key}": x for key, x in own.items()}


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.Q4_0], ids=lambda kind: kind.name)
def test_llama_3(kind, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = random_llama(**SIZES, rope_parameters=rope, tie_word_embeddings=kind == Type.F16)
    keys, tensors = convert(model, "llama", kind)
    divisors = 500.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq
    tensors["rope_freqs.weight"] = floats(divisors)
    assert_agrees(model, write(tmp_path / "x.gguf", keys, tensors))


@pytest.mark.parametrize("kernels", ["reference", F32_KERNELS])
def test_matrices_of_several_float_types_each_keep_their_values(kernels, tmp_path):
    keys, exact = convert(random_llama(**SIZES), "llama", Type.F32)
    mixed, kinds = dict(exact), cycle([Type.BF16, Type.F16, Type.F32, Type.BF16])
    for name, (values, _) in exact.items():
        if values.ndim > 1:
            mixed[name] = gguf.quantize(values, kind := next(kinds)), kind
            exact[name] = floats(gguf.dequantize(*mixed[name]))

    def logits(name, tensors, **options):
        options = EngineOptions(kernels=kernels, **options)
        engine = Engine(open_checkpoint(write(tmp_path / name, keys, tensors), options), options)
        return run(engine, segment(engine, 0, 0, PROMPT, TokenTree()))

    expected = logits("f32.gguf", exact)
    assert (logits("mixed.gguf", mixed) - expected).abs().max() < 1e-4
    assert (logits("rounded.gguf", mixed, dtype="bfloat16") - expected).abs().max() > 1e-3


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN_KEYS |= {"rope.scaling.original_context_length": 16}


@pytest.mark.parametrize(
    ("rope", "own"),
    [
        (
            YARN | {"attn_factor": 0.878},
            YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.878},
        ),
        (YARN | {"attn_factor": 1.0}, YARN_KEYS | {"rope.scaling.yarn_attn_factor": 1.0}),
        (
            YARN | {"beta_fast": 2.0, "beta_slow": 0.1},
            YARN_KEYS | {"rope.scaling.yarn_beta_fast": 2.0, "rope.scaling.yarn_beta_slow": 0.1},
        ),
        (
            YARN | {"original_max_position_embeddings": 256},
            YARN_KEYS | {"rope.scaling.original_context_length": 0, "context_length": 256},
        ),
        ({"rope_type": "default"}, {"rope.scaling.factor": 0.0, "rope.scale_linear": 4.0}),
        ({"rope_type": "linear", "factor": 4.0}, {"rope.scale_linear": 4.0}),
        (
            {"rope_type": "linear", "factor": 2.0},
            {"rope.scaling.factor": 2.0, "rope.scale_linear": 4.0, "rope.scaling.attn_factor": 1.0},
        ),
    ],
)
def test_rope_scaling(tmp_path, rope, own):
    model = random_llama(**SIZES, rope_parameters=rope | {"rope_theta": 500.0})
    keys, tensors = convert(model, "llama")
    assert_agrees(model, write(tmp_path / "x.gguf", with_keys(keys, own), tensors))


def test_an_attention_factor_can_be_given_as_an_override(tmp_path):
    rope = YARN | {"attention_factor": 1.5}
    model = random_llama(**SIZES, rope_parameters=rope | {"rope_theta": 500.0})
    keys, tensors = convert(model, "llama")
    keys = with_keys(keys, YARN_KEYS | {"rope.scaling.yarn_attn_factor": 1.5})
    path = write(tmp_path / "x.gguf", keys, tensors)
    assert_agrees(model, path, hf_overrides={"rope_parameters": rope})


def test_parts_that_are_not_of_one_split_are_refused(llama, tmp_path):
    write(tmp_path / "x.gguf", *llama, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    third.write_bytes(second.read_bytes())
    with pytest.raises(StartupError, match=r"x-00003-of-00003\.gguf says that it is part 2"):
        open_checkpoint(str(first))


def test_a_key_that_is_given_twice_is_refused(llama, tmp_path):
    write(path := tmp_path / "x.gguf", llama[0] | {"llama.block_c0unt": 1}, llama[1])
    path.write_bytes(path.read_bytes().replace(b"block_c0unt", b"block_count"))
    with pytest.raises(StartupError, match=r"the key llama\.block_count twice"):
        open_checkpoint(str(path))


def test_fused_qkv_in_a_split_file(tmp_path):
    keys, tensors = convert(model := random_llama(**SIZES), "llama")
    parts = [tensors.pop(f"blk.1.attn_{each}.weight")[0] for each in "qkv"]
    tensors["blk.1.attn_qkv.weight"] = np.concatenate(parts), Type.Q8_0
    write(tmp_path / "x.gguf", keys, tensors, split_max_tensors=8)
    assert_agrees(model, str(tmp_path / "x-00002-of-00003.gguf"))
    (tmp_path / "x-00003-of-00003.gguf").unlink()
    with pytest.raises(StartupError, match="x-00003-of-00003"):
        load(str(tmp_path / "x-00001-of-00003.gguf"))
    with pytest.raises(StartupError, match="one of 3 files"):
        load(str((tmp_path / "x-00001-of-00003.gguf").rename(tmp_path / "y.gguf")))


def test_granite_moe(tmp_path):
    model = random_family("granite-moe", **SIZES, attention_bias=True)
    keys, tensors = convert(model, "granitemoe")
    own = {"expert_count": 6, "expert_used_count": 2, "attention.scale": 0.1, "logit_scale": 2.0}
    own |= {"embedding_scale": 3.0, "residual_scale": 0.4}
    assert_agrees(model, write(tmp_path / "x.gguf", with_keys(keys, own), tensors))


def test_glm_without_its_mtp_layer(tmp_path):
    model = random_family("glm4-moe", **SIZES, moe_intermediate_size=32)
    keys, tensors = convert(model, "glm4moe")
    own = {"block_count": 3, "nextn_predict_layers": 1, "rope.dimension_count": 8}
    own |= {"expert_count": 12, "expert_used_count": 3, "expert_feed_forward_length": 32}
    own |= {"expert_group_count": 4, "expert_group_used_count": 2, "expert_shared_count": 1}
    own |= {"expert_weights_scale": 2.5, "expert_weights_norm": True}
    own |= {"leading_dense_block_count": 1}
    tensors["blk.2.nextn.enorm.weight"] = floats([1] * 64)
    assert_agrees(model, path := write(tmp_path / "x.gguf", with_keys(keys, own), tensors))
    assert open_checkpoint(path).has("model.layers.2.enorm.weight")


def test_gemma_4_with_experts(tmp_path):
    model = random_family("gemma4-moe", **SIZES, moe_intermediate_size=32)
    keys, tensors = convert(model, "gemma4")
    own = {"attention.sliding_window": 9, "attention.sliding_window_pattern": [True, False]}
    own |= {"attention.key_length": 32, "attention.key_length_swa": 16}
    own |= {"attention.head_count_kv": [2, 1], "embedding_length_per_layer_input": 0}
    own |= {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 32}
    tensors["rope_freqs.weight"] = floats([1] * 4 + [1e30] * 12)
    assert_agrees(model, write(tmp_path / "x.gguf", with_keys(keys, own), tensors))


def test_a_rank_reads_its_own_part(llama, tmp_path):
    checkpoint = open_checkpoint(write(tmp_path / "x.gguf", *llama))
    name = "model.layers.1.self_attn.q_proj.weight"
    whole = checkpoint.weight(name, (64, 64), torch.float32).float()
    part = checkpoint.weight(name, (Span(16, 32, 64), Span(20, 64, 64)), torch.float32)
    assert torch.equal(part.float(), whole[16:32, 20:])


def test_the_numerics_id_follows_the_weights_and_not_the_neighbours(llama, tmp_path):
    keys, tensors = llama
    first = load(path := write(tmp_path / "x.gguf", keys, tensors), kernels="reference")
    save(random_llama(), tmp_path)
    assert load(path, kernels="reference").numerics_id == first.numerics_id
    write(path, keys, tensors | {"blk.0.attn_v.weight": tensors["blk.1.attn_v.weight"]})
    assert load(path, kernels="reference").numerics_id != first.numerics_id


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        (
            {"general.architecture": "mamba"},
            {},
            "architecture mamba, for which draftwire lacks a model family or its GGUF layout$",
        ),
        (
            {"general.architecture": "gemma2", "gemma2.attn_logit_softcapping": 50.0},
            {},
            "architecture gemma2, for which draftwire lacks soft-capped attention scores$",
        ),
        ({"general.type": "adapter"}, {}, "of the type adapter, not a model"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "it uses llama.attention.clamp_kqv, which"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal = False"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "llama.rope.scaling.type = longrope"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "llama.rope.scaling.attn_factor = 1.2"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count = 8"),
        ({"llama.feed_forward_length": [96, 32]}, {}, "feed_forward_length differs by layer"),
        ({"llama.feed_forward_length": 32}, {}, r"ffn_gate.weight of .* has shape \(96, 64\)"),
        ({"llama.block_count": None}, {}, "it has no llama.block_count"),
        ({"llama.block_count": 1}, {}, "no use for: blk.1.attn_k.weight"),
        ({}, {"blk.0.ffn_up.bias": floats([0] * 96)}, "no use for: blk.0.ffn_up.bias"),
        ({}, {"blk.1.ffn_up.weight": None}, "no tensor for model.layers.1.mlp.up_proj"),
        ({}, {"x": (np.zeros((1, 292), np.uint8), Type.Q8_K)}, "x has the type Q8_K; draftwire"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused(llama, tmp_path, keys, tensors, message):
    with pytest.raises(StartupError, match=message):
        load(write(tmp_path / "x.gguf", llama[0] | keys, llama[1] | tensors), kernels="reference")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], r"cut off, at [\d,]+ of [\d,]+ bytes"),
        (lambda data: data[:1000], "cut off within its header"),
        (lambda data: b"", "cut off within its header"),
        (lambda data: data[:16] + b"\xff" * 16 + data[32:], "cut off within its header"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "GGUF version 1"),
        (lambda data: b"<html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(llama, tmp_path, damage, message):
    write(path := tmp_path / "x.gguf", *llama)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=f"x.gguf: .*{message}"):
        open_checkpoint(str(path))


def test_options_that_do_not_fit_a_gguf_are_refused(llama, tmp_path):
    path = write(tmp_path / "x.gguf", *llama)
    with pytest.raises(StartupError, match="is a file, so it has no revision v1"):
        open_checkpoint(path, EngineOptions(revision="v1"))
    with pytest.raises(StartupError, match="--load-format safetensors"):
        open_checkpoint(path, EngineOptions(load_format="safetensors"))
    with pytest.raises(StartupError, match="--load-format dummy"):
        open_checkpoint(path, EngineOptions(load_format="dummy"))
    with pytest.raises(StartupError, match=r"y\.gguf is not a file"):
        open_checkpoint(str(tmp_path / "y.gguf"))


def test_a_file_needs_no_suffix(llama, tmp_path):
    assert open_checkpoint(write(tmp_path / "sha256-0f", *llama)).quant_method == "gguf"
