"""The check of published configs."""

from benchmarks import configs
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from tests.support.checkpoints import random_family


def test_the_smaller_copy_has_each_kind_of_layer_and_gives_a_token(tmp_path, monkeypatch):
    config = random_family(
        "nemotron-3", hybrid_override_pattern="MEM*EM", num_hidden_layers=6
    ).config
    config.save_pretrained(tmp_path)
    overrides = configs.shrinking_overrides(open_checkpoint(str(tmp_path)))
    small = read_family(
        open_checkpoint(str(tmp_path), EngineOptions(hf_overrides=overrides))
    ).config
    assert [each.has_mixer for each in small.layers] == [True, False, True, True]
    assert (small.query_heads, small.layers[-1].kv) == (3, KvShape(1, 24))

    monkeypatch.setattr(configs, "_PROMPT_TOKENS", 40)
    config.to_json_file(tmp_path / "tiny_config.json")
    assert configs.judge(tmp_path / "tiny", runs=True)[1].startswith("tiny gives token")
