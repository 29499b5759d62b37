"""Small passes on the C kernels, replayed without the model's Python."""

import pytest
import torch

from draftwire_engine.kernels.cpu import ops
from draftwire_engine.models.decoder import DecoderLayer
from tests.support.checkpoints import random_family, save
from tests.support.engines import load, step_by_step


@pytest.mark.parametrize("family", ["granite-moe", "gpt-oss", "qwen3-next", "gemma4-moe"])
def test_a_replay_routes_each_token_anew_and_runs_no_layer(tmp_path, monkeypatch, family):
    engine, tokens = load(save(random_family(family), tmp_path, corpus=None)), range(3, 300, 30)
    assert engine.cache.has_window_group or family == "granite-moe"
    with monkeypatch.context() as eagerly:
        eagerly.setattr(ops, "_MAX_TAPED_ROWS", 0)
        expected = step_by_step(engine, tokens)
    step_by_step(engine, [1])
    monkeypatch.delattr(DecoderLayer, "after_mixer")
    assert all(map(torch.equal, step_by_step(engine, tokens), expected))
