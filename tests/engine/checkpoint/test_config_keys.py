"""Keys of a config, and of --hf-overrides, that must not go unread."""

import pytest
from transformers import AutoConfig

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PARTIAL = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}


@pytest.fixture
def read(tmp_path):
    def read(kind, overrides=None, **fields):
        AutoConfig.for_model(kind, **fields).save_pretrained(tmp_path)
        return read_family(
            open_checkpoint(str(tmp_path), EngineOptions(hf_overrides=overrides))
        ).config

    return read


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_parameters": YARN},
        {"rope_scaling": YARN},
        {"text_config": {"rope_parameters": YARN}},
        {"text_config": {"rope_scaling": YARN}},
    ],
)
def test_an_override_of_rope_reaches_a_nested_text_model(read, overrides):
    config = read("qwen3_5", overrides, text_config={"rope_parameters": dict(PARTIAL)})
    expected = PARTIAL | {"rope_type": "yarn", "factor": 4.0}
    assert config.layers[-1].rope.items() >= expected.items()


def test_so_does_any_other_field_of_the_text_model(read):
    config = read("qwen3_vl", {"max_position_embeddings": 77, "rope_theta": 9.0})
    assert (config.max_positions, config.layers[0].rope["rope_theta"]) == (77, 9.0)


@pytest.mark.parametrize(
    ("overrides", "rotated"), [({"rope_scaling": YARN}, 64), ({"partial_rotary_factor": 0.25}, 32)]
)
def test_the_rotated_share_of_a_head_changes_only_if_it_is_overridden(read, overrides, rotated):
    config = read("minimax_m2", overrides, rope_parameters=dict(PARTIAL), head_dim=128)
    assert config.layers[0].rotary_dim == rotated


def test_an_override_may_have_the_older_name_of_dtype(read):
    assert str(read("llama", {"torch_dtype": "float16"}, dtype="bfloat16").dtype) == "torch.float16"


def test_one_rope_for_a_model_that_has_one_for_each_kind_of_layer_is_refused(read):
    with pytest.raises(StartupError, match=r"rope_parameters .* full_attention"):
        read("gemma4_text", {"rope_theta": 9.0})


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_dim": 8},
        {"use_fope": True},
        {"extrapolation_factor": 0.5},
        {"apply_yarn_scaling": False},
    ],
)
def test_a_rope_setting_that_only_other_servers_read_is_refused(read, setting):
    with pytest.raises(StartupError, match=next(iter(setting))):
        read("llama", rope_parameters=YARN | setting)


def test_an_unknown_rope_setting_is_named(read, caplog):
    read("llama", rope_parameters=YARN | {"twist": 2, "extrapolation_factor": 1, "finetuned": True})
    [ours] = (each for each in caplog.records if each.name.startswith("draftwire"))
    assert ours.args[-1] == "twist"
