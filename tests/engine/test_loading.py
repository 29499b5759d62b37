import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from draftwire.errors import StartupError
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.memory import KvPlan, Memory, plan_kv
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import read_text_config
from tests.support.engines import load


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantized weights \(awq\)"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 101}, r"has shape \(100, 72\)"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 9, "factor": 2.0}}, "dynamic"),
        ({"vocab_size": 10**13}, "not enough memory"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(copy, changes, message):
    edit(copy / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(str(copy))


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


def test_without_the_extension_the_reference_ops_run_with_a_warning(tiny, monkeypatch, caplog):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if "_native" in name else find_spec(name)
    )
    assert not load(tiny).ops.exact
    assert "C kernels were not built" in caplog.text


def test_sampling_defaults_and_end_tokens_come_from_the_generation_config(copy):
    settings = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "eos_token_id": [3, 4]}
    edit(copy / "generation_config.json", **settings)
    text = read_text_config(Checkpoint(str(copy)), None)
    assert (text.default_sampling.temperature, text.default_sampling.top_p) == (0.5, 0.75)
    assert text.eos_token_ids == [3, 4]


def plan(free, **options):
    sizes = {"weight_bytes": 1000, "token_bytes": 1, "max_positions": 320}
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
