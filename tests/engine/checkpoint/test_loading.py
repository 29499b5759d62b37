import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftwire.errors import StartupError
from draftwire_draft.drafters import load_drafter
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import read_text_config
from draftwire_engine.kv_cache.sizes import KvSizes
from draftwire_engine.memory import KvPlan, Memory, plan_kv
from draftwire_engine.options import EngineOptions
from draftwire_target.startup.loading import TargetOptions, load_target
from tests.support.checkpoints import (
    edit_json,
    edit_tensors,
    random_family,
    random_llama,
    save,
    to_pickle,
)
from tests.support.engines import load

QUERIES = "model.layers.1.self_attn.q_proj"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "method bitsandbytes"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 101}, r"has shape \(100, 72\)"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 9, "factor": 2.0}}, "dynamic"),
        ({"num_hidden_layers": 1}, "no use for: model.layers.1.*, and 1 more"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        (
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}},
            "partial_rotary_factor 0.5",
        ),
        ({"model_type": "olmo"}, "model_type olmo"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 16}, "sliding_window"),
        (
            {
                "sliding_window": 512,
                "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4},
            },
            "sliding_window",
        ),
        ({"attention_chunk_size": 16}, "attention_chunk_size"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps"),
        ({"dtype": "float8_e4m3fn"}, "dtype torch.float8"),
        ({"transformers_weights": "../model.safetensors"}, "its config names"),
        ({"vocab_size": 10**13}, "not enough memory"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(str(copy))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "algo W4A8_AWQ"),
        ("adapter_config.json", {"peft_type": "LORA"}, "adapter"),
    ],
)
def test_a_file_that_changes_the_weights_is_refused(copy, name, fields, message):
    edit_json(copy / name, **fields)
    with pytest.raises(StartupError, match=message):
        load(str(copy))


@pytest.mark.parametrize("loader", [load, lambda name: load_drafter(name, EngineOptions())])
@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight", torch.ones(144, 72).to(torch.float8_e4m3fn), "stored as float8_e4m3fn"),
        ("weight", torch.ones(144, 36, dtype=torch.uint8), "stored as uint8"),
        ("weight_scale", torch.tensor(2.0), f"no use for: {QUERIES}.weight_scale"),
        ("bias", torch.ones(144), f"no use for: {QUERIES}.bias"),
    ],
)
def test_a_tensor_that_would_be_misread_or_skipped_is_refused(copy, loader, name, tensor, message):
    edit_tensors(copy, {f"{QUERIES}.{name}": tensor})
    with pytest.raises(StartupError, match=message):
        loader(str(copy))


def test_only_a_gemma_layer_that_shares_kv_may_leave_its_own_unread(tmp_path):
    folder, keys = save(random_family("gemma4-small"), tmp_path), torch.ones(32, 64)
    edit_tensors(folder, {"model.layers.3.self_attn.k_proj.weight": keys})
    load(folder)
    edit_tensors(folder, {"model.layers.13.self_attn.k_proj.weight": keys})
    with pytest.raises(StartupError, match=r"no use for: model.layers.13[^,]*$"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{QUERIES}.bias", "no use for: model.layers.1"),
        ("model.norm.weight", "a second model.norm"),
    ],
)
def test_a_shard_is_checked_for_tensors_that_its_index_omits(tmp_path, name, message):
    folder = save(random_llama(), tmp_path, max_shard_size="40KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    edit_tensors(folder, {name: torch.ones(72)}, shards["lm_head.weight"])
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_missing_shard_is_named(tmp_path):
    save(random_llama(), tmp_path, max_shard_size="40KB")
    (shard := next(tmp_path.glob("model-00002*"))).unlink()
    with pytest.raises(StartupError, match=f"cannot find {shard.name}"):
        load(str(tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "pytorch_model.bin",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ],
)
def test_a_git_lfs_pointer_is_named_as_one(copy, name):
    if name.endswith(".bin"):
        to_pickle(copy)
    (copy / name).write_text(LFS_POINTER)
    with pytest.raises(StartupError, match=f"{name} of .* is a Git LFS pointer.*git lfs pull"):
        load_target(TargetOptions(model=str(copy), engine=EngineOptions()))


def test_a_pointer_in_place_of_a_file_that_is_not_read_is_harmless(copy):
    for name in ("pytorch_model.bin", "tokenizer.model"):
        (copy / name).write_text(LFS_POINTER)
    assert load_target(TargetOptions(model=str(copy), engine=EngineOptions())).info.exact


@pytest.mark.parametrize(
    ("template", "cause"),
    [("\n{% for m in messages %}", "line 2: Unexpected end"), ("{{ 1 | nosuch }}", "nosuch")],
)
def test_a_chat_template_that_does_not_parse_stops_a_target_before_its_weights(
    copy, template, cause
):
    (copy / "chat_template.jinja").write_text(template)
    load_drafter(str(copy), EngineOptions())  # A drafter never uses it.
    (copy / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=f"chat template of .* does not parse.*{cause}"):
        load_target(TargetOptions(model=str(copy), engine=EngineOptions()))


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0}, 512),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}, 384),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 128),
        ({"rope_type": "linear", "factor": 2.0}, 256),
        ({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}, 128),
    ],
)
def test_rope_scaling_lengthens_the_context(copy, rope, context):
    edit_json(copy / "config.json", max_position_embeddings=128, rope_scaling=rope)
    assert load(str(copy)).max_model_len == context
    with pytest.raises(StartupError, match=f"above the model's own {context}"):
        load(str(copy), max_model_len=context + 1)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"{ cut")])
def test_a_missing_or_damaged_file_gives_one_line(copy, name, damage):
    damage(copy / name)
    with pytest.raises(StartupError, match=name.removeprefix("model.").removesuffix(".json")) as e:
        load(str(copy))
    assert "\n" not in str(e.value)


def test_the_numerics_id_follows_weights_dtype_and_kernels_but_not_the_folder(
    tiny, tiny_draft, copy
):
    ours = load(tiny).numerics_id
    assert load(str(copy), max_model_len=64).numerics_id == ours
    others = [load(tiny_draft), load(tiny, dtype="float16"), load(tiny, kernels="reference")]
    assert len({ours, *(engine.numerics_id for engine in others)}) == 4


def test_the_numerics_id_follows_the_last_bit_of_every_tensor(tmp_path):
    model = random_llama(num_hidden_layers=1, tie_word_embeddings=True)
    folder = save(model, tmp_path, corpus=None, dtype=torch.float32)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    assert "lm_head.weight" in tensors

    def numerics_id():
        edit_tensors(folder, tensors)
        return load(folder, dtype="bfloat16", kernels="reference").numerics_id

    ids = {numerics_id()}
    for tensor in reversed(tensors.values()):  # First the copy in lm_head.
        tensor.view(torch.int32).view(-1)[-1] ^= 1
        ids.add(numerics_id())
    assert len(ids) == 1 + len(tensors)


def test_a_tied_copy_is_not_held_twice(tmp_path):
    folder = save(random_llama(tie_word_embeddings=True), tmp_path, corpus=None)
    before = load(folder)
    embedding = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, {"lm_head.weight": embedding})
    assert load(folder).numerics_id == before.numerics_id  # It hashes all that is loaded.


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_looked_for(copy):
    edit_json(copy / "config.json", vocab_size=10**13, tie_word_embeddings=True)
    (copy / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="not enough memory"):
        load(str(copy))


def test_without_the_extension_the_reference_ops_take_a_flag(tiny, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if "_native" in name else find_spec(name)
    )
    with pytest.raises(StartupError, match=r"C compiler.*--kernels reference"):
        load(tiny)
    assert load(tiny, exact=False).ops.name == load(tiny, kernels="reference").ops.name


def test_sampling_defaults_and_end_tokens_come_from_the_generation_config(copy):
    settings = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "eos_token_id": [3, 4]}
    edit_json(copy / "generation_config.json", **settings)
    text = read_text_config(open_checkpoint(str(copy)), None)
    assert (text.default_sampling.temperature, text.default_sampling.top_p) == (0.5, 0.75)
    assert text.eos_token_ids == [3, 4]


def plan(free, **options):
    sizes = {"weight_bytes": 1000, "sizes": KvSizes(32), "max_positions": 320}
    return plan_kv(EngineOptions(**options), Memory(free, 0.4), **sizes)


def test_kv_takes_a_share_of_free_memory_and_limits_the_context_only_if_it_may():
    assert plan(2600) == KvPlan(pages=20, max_model_len=320)
    assert plan(1400) == KvPlan(pages=5, max_model_len=128)
    assert plan(1400, kv_cache_memory_bytes=160) == KvPlan(pages=5, max_model_len=160)
    assert plan(1400, max_model_len=320) == KvPlan(pages=10, max_model_len=320)
    with pytest.raises(StartupError, match="not enough memory"):
        plan(1300, max_model_len=320)
    with pytest.raises(StartupError, match="raise --kv-cache-memory-bytes"):
        plan(9999, max_model_len=320, kv_cache_memory_bytes=64)
    with pytest.raises(StartupError, match="above the model's own 320"):
        plan(9999, max_model_len=321)
