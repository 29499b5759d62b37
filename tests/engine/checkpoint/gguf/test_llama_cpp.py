"""Every family, in files that llama.cpp's own converter and llama-quantize write.

Set LLAMA_CPP to a copy of its source, and put its programs on the PATH.
"""

import json
import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from draftwire_engine.checkpoint.gguf.header import read_header
from draftwire_engine.checkpoint.gguf.tokenizer import build_tokenizer
from tests.draft_service.test_heads import TOLERANCE, Pair, worst_error  # noqa: F401
from tests.engine.models.test_against_transformers import (
    LLAMA3_ROPE,
    TOWER,
    TOWERS,
    YARN_ROPE,
    logits_at_every_position,
    oracle_logits,
)
from tests.engine.models.test_families import PIXTRAL, QWEN_TOWER, tensors_of
from tests.support.checkpoints import (
    FAMILIES,
    LONG_ROPE,
    MOE_FAMILIES,
    SHORT_YARN,
    edit_tensors,
    random_family,
    random_llama,
    save,
)
from tests.support.engines import load
from tests.support.mtp import drafts_of_transformers, with_mtp

SOURCE = os.environ.get("LLAMA_CPP")
pytestmark = pytest.mark.skipif(not SOURCE, reason="needs llama.cpp's source in LLAMA_CPP")

TOKEN_IDS = list(range(5, 300, 9))
# Rows of 256 take the K types, and rows of 96 what llama-quantize falls back to.
SIZES = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 4}
SIZES |= {"head_dim": 16, "initializer_range": 0.08}
EXPERT = {"moe_intermediate_size": 96}
# A GGUF has no place for these families' windows, or for a dense layer among Qwen's experts.
QWEN = {"use_sliding_window": False}
# The converter cuts Gemma's embedding to the tokenizer's size.
GEMMA = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 317)
# As published. The converter would assume softmax, and keeps only one of the two scales.
DEEPSEEK = {"scoring_func": "sigmoid"}
DEEPSEEK |= {"rope_parameters": SHORT_YARN | {"mscale": 0.5, "mscale_all_dim": 0.5}}
PHI = {"head_dim": 64}
GRANITE_4 = {"head_dim": 64, "shared_intermediate_size": 96, "mamba_n_heads": 8, "mamba_d_head": 64}
NEMOTRON = EXPERT | {"mamba_head_dim": 64, "moe_shared_expert_intermediate_size": 96}
CHANGES = {
    "granite4": GRANITE_4 | {"num_experts_per_tok": 0},
    "granite4-moe": GRANITE_4 | {"mamba_n_groups": 2},
    "granite4-micro": GRANITE_4
    | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}
    | {"num_experts_per_tok": 0},
    "nemotron-h": NEMOTRON,
    "nemotron-3": NEMOTRON,
    "llama3": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    # Every row is whole blocks of every type.
    "llama-wide": {"intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1},
    "llama-yarn": {"rope_parameters": YARN_ROPE | {"attn_factor": 0.878}},
    "ministral3": {
        "rope_parameters": FAMILIES["ministral3"]["rope_parameters"]
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": QWEN | {"head_dim": 64},
    "qwen3": QWEN,
    "qwen3-moe": EXPERT | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3-next": EXPERT | {"mlp_only_layers": []},
    "qwen3.5-moe": EXPERT,
    "granite": {"head_dim": 64},
    "granite-moe": {"head_dim": 64},
    "glm4-moe": EXPERT,
    # A GGUF implies the published Gemma 3's pattern of windows, and its scale of attention.
    "gemma3": {
        "vocab_size": GEMMA["vocab_size"],
        "num_hidden_layers": 6,
        "layer_types": None,
        "query_pre_attn_scalar": SIZES["head_dim"],
        "rope_local_base_freq": 300.0,
    },
    "phi3": PHI,
    "phi4-mini": PHI | {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 12 / 64}},
    "gemma4-small": GEMMA | {"hidden_size_per_layer_input": 32},
    "gemma4-large": GEMMA,
    "gemma4-unified": GEMMA,
    "gemma4-moe": GEMMA | EXPERT,
    "deepseek": EXPERT | DEEPSEEK | {"qk_nope_head_dim": 32, "v_head_dim": 32},
}
SIGLIP = TOWER | {"intermediate_size": 16, "image_size": 32, "patch_size": 2}
WRAPPERS = {
    "qwen3_vl": ("qwen3", {"vision_config": QWEN_TOWER}),
    "qwen3_vl_moe": ("qwen3-moe", {"vision_config": QWEN_TOWER}),
    "qwen3_5": ("qwen3.5", {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3.5-moe", {"vision_config": QWEN_TOWER}),
    "mistral3": ("ministral3", {"vision_config": PIXTRAL}),
    "gemma3+vision": ("gemma3", {"vision_config": SIGLIP}),
    "gemma4": ("gemma4-small", TOWERS["gemma4"]),
    "gemma4_unified": ("gemma4-unified", TOWERS["gemma4_unified"]),
}
# A file's type, and a type of block that it has. llama-quantize takes 5 to 10 s to set up the grids
# of IQ1, IQ2_S and IQ3_XXS, so those are left to test_blocks.py.
SMALL_TYPES = {"Q3_K_M": "Q3_K", "IQ3_M": "IQ3_S"}
SMALL_TYPES |= {each: each for each in ("Q1_0", "Q2_0", "Q2_K", "TQ1_0", "TQ2_0")}
SMALL_TYPES |= {each: each for each in ("IQ2_XXS", "IQ4_NL", "IQ4_XS")}
_UNCONVERTIBLE = {"mistral-mixed", "gemma4-unified"}  # The second only outside its wrapper.
NAMES = sorted({*FAMILIES, *MOE_FAMILIES, *CHANGES, *WRAPPERS} - _UNCONVERTIBLE)


def write_original(name, folder):
    """Returns what transformers computes with it."""
    if name.endswith("+mtp"):
        with_mtp(name.removesuffix("+mtp"), folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return oracle_logits(model, TOKEN_IDS), drafts_of_transformers(folder)
    family, towers = WRAPPERS.get(name, (name, None))
    settings = deepcopy(SIZES | CHANGES.get(family, {}))
    model = (
        random_llama(**settings)
        if "llama" in family
        else random_family(family.removesuffix("-micro"), **settings)
    )
    logits = oracle_logits(model, TOKEN_IDS)
    kind = name.removesuffix("+vision")
    save(wrapped(model, kind, towers) if towers else model, folder, dtype=torch.float32)
    if name == "qwen3_vl_moe":  # The converter expects its makers' stacks, which are transposed.
        stacks = {key: x for key, x in tensors_of(folder).items() if ".experts." in key}
        edit_tensors(folder, {key: x.mT.contiguous() for key, x in stacks.items()})
    if name.startswith(("granite4", "nemotron")):
        as_published(folder / "config.json", model.config)
    return logits


def as_published(path, config):
    """The converter knows the makers' names for the kinds of layer."""
    fields = json.loads(path.read_text().replace('"full_attention"', '"attention"'))
    if config.model_type == "nemotron_h":
        del fields["layers_block_type"]
        fields["hybrid_override_pattern"] = config.hybrid_override_pattern
        fields["num_hidden_layers"] = config.num_hidden_layers
    path.write_text(json.dumps(fields))


def wrapped(text, kind, towers):
    fields = deepcopy(text.config.to_diff_dict())
    if "qwen" in kind:
        fields["rope_parameters"]["mrope_section"] = [1, 1, 1]
        del fields["model_type"]
    tied = {"tie_word_embeddings": text.config.tie_word_embeddings}
    config = AutoConfig.for_model(kind, text_config=fields, **deepcopy(towers), **tied)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """Each selected model's folder, and transformers' logits."""
    tests = [each for each in request.session.items if "converted" in each.fixturenames]
    root, names = tmp_path_factory.mktemp("converted"), {x.callspec.params["name"] for x in tests}
    models = {name: (root / name, write_original(name, root / name)) for name in names}
    script = Path(__file__).with_name("run_converter.py")
    command = [sys.executable, script, SOURCE, *(root / name for name in names)]
    subprocess.run(command, check=True, capture_output=True)
    return models


def logits_of(path):
    return logits_at_every_position(load(str(path), kernels="reference"), TOKEN_IDS)


def header_of(path):
    with path.open("rb") as stream:
        return read_header(path.name, stream)


def even_imatrix(path):
    """The IQ types below 3 bits need an importance matrix."""
    writer = gguf.GGUFWriter(out := path.with_name("imatrix.gguf"), "llama")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, stored in header_of(path).tensors.items():
        writer.add_tensor(f"{name}.in_sum2", np.ones((1, stored.shape[-1]), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def quantize(path, kind, *flags):
    out = path.with_name(f"{path.stem}-{kind}.gguf")
    command = ["llama-quantize", "--allow-requantize", *flags, path, out, kind, "1"]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "invalid ftype" in run.stderr:
        pytest.skip(f"this llama-quantize is older than {kind}")
    assert not run.returncode, run.stderr
    return out


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_model_is_its_original(converted, name):
    folder, expected = converted[name]
    assert not (folder / "error").exists(), (folder / "error").read_text()
    assert (logits_of(folder / "f32.gguf") - expected).abs().max() < 2e-3


@pytest.mark.parametrize("name", ["phi4-mini"])
def test_a_long_context_takes_the_files_long_factors(converted, name):
    folder, short = converted[name]
    ours, original = (
        logits_at_every_position(load(str(each), kernels="reference", max_model_len=300), TOKEN_IDS)
        for each in (folder / "f32.gguf", folder)
    )
    assert (ours - original).abs().max() < 2e-3 < (ours - short).abs().max()


@pytest.mark.parametrize("name", ["glm4-moe+mtp", "qwen3.5+mtp", "qwen3-next+mtp"])
def test_an_mtp_layer_drafts_as_its_original_does(converted, worst_error, name):  # noqa: F811
    folder, (logits, drafts) = converted[name]
    assert not (folder / "error").exists(), (folder / "error").read_text()
    assert (logits_of(folder / "f32.gguf") - logits).abs().max() < 2e-3
    assert worst_error(Pair("mtp", str(folder / "f32.gguf")), drafts) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "Q4_K_M") for name in NAMES if name not in (*WRAPPERS, "llama-wide")]
    + [("llama3", kind) for kind in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_K_M", "Q6_K")]
    + [("gpt-oss", "MXFP4_MOE"), ("qwen3-moe", "Q3_K_M"), ("qwen3-moe", "IQ4_XS")]
    + [("llama-wide", kind) for kind in SMALL_TYPES],
)
def test_a_quantized_model_is_what_llama_quantize_expands_it_to(converted, name, kind):
    path = converted[name][0] / "f32.gguf"
    flags = ("--imatrix", even_imatrix(path)) if kind == "IQ2_XXS" else ()
    if "nemotron" in name:  # An older llama-quantize needs a key that the converter leaves out.
        flags = ("--override-kv", "nemotron_h_moe.attention.layer_norm_rms_epsilon=float:1e-5")
    packed = quantize(path, kind, *flags)
    if name == "llama-wide":
        assert SMALL_TYPES[kind] in {each.type.name for each in header_of(packed).tensors.values()}
    ours = logits_at_every_position(
        load(str(packed), kernels="reference", dtype="float32"), TOKEN_IDS
    )
    assert (ours - logits_of(quantize(packed, "F32"))).abs().max() < 2e-3
    assert (ours - converted[name][1]).abs().max() > 0.01


@pytest.mark.parametrize(
    "vocabulary",
    [
        "llama-spm",
        "llama-bpe",
        "phi-3",
        "qwen2",
        "qwen35",
        "gemma-4",
        "gpt-2",
        "refact",
        "deepseek-coder",
    ],
)
def test_a_published_vocabulary_gives_the_tokens_that_llama_cpp_expects(vocabulary):
    path = Path(SOURCE, "models", f"ggml-vocab-{vocabulary}.gguf")
    metadata = header_of(path).metadata
    # Where a file does not say, we normalize as the original does, and llama.cpp does not.
    tokenizer = build_tokenizer({"tokenizer.ggml.normalizer.nfc": False} | metadata)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == [*map(int, line.split())]
