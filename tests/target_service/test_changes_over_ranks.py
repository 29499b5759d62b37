"""Adapters and new weights reach every rank."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftwire.errors import StartupError
from draftwire_engine.batch import NO_SLOT
from draftwire_target.checks.invariance import prove_invariance
from tests.support.adapters import HYBRID_MODULES, prompt_segment, save_adapter
from tests.support.checkpoints import edit_tensors, random_family, save, trained
from tests.target_service.verify.test_dp_attention import spread  # noqa: F401

pytestmark = pytest.mark.parametrize("dp_attention", [False, True])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = random_family("qwen3-next")
    folder = save(model, tmp_path_factory.mktemp("base"), corpus=None, dtype=torch.float32)
    return model, folder


def logits(target, *slots):
    engine, verifier = target
    outputs = verifier.verify([prompt_segment(engine, *each) for each in enumerate(slots)])
    engine.pool.clear()
    return [each.logits for each in outputs]


def test_an_adapter_is_sharded_like_its_base(spread, base, tmp_path, dp_attention):  # noqa: F811
    modules = [*HYBRID_MODULES, "embed_tokens", "lm_head"]
    folder, expected = save_adapter(base[0], tmp_path, target_modules=modules)
    engine, verifier = target = spread(base[1], 2, dp_attention, enable_lora=True, max_loras=2)
    engine.set_adapter(1, engine.read_adapter(folder))
    assert not engine.overflows(1)
    assert not prove_invariance(engine, verifier, 16).failures
    first, second, plain = logits(target, 1, 1, NO_SLOT)
    assert (first.log_softmax(1) - expected).abs().mean() < 0.02 < (first - plain).abs().mean() / 10
    assert torch.equal(first, second)
    assert torch.equal(first, *logits(target, 1))


def test_all_ranks_take_new_weights_or_none_does(spread, base, tmp_path, dp_attention):  # noqa: F811
    target, new = spread(base[1], 2, dp_attention), trained(base[1], tmp_path / "new")
    engine, fresh = target[0], spread(new, 2, dp_attention)
    engine.replace_model(new)
    assert engine.numerics_id == fresh[0].numerics_id

    # Only the second rank reads the last expert.
    bad, name = trained(new, tmp_path / "bad"), "model.layers.0.mlp.experts.4.up_proj.weight"
    edit_tensors(bad, {name: load_file(Path(bad, "model.safetensors"))[name] * torch.nan})
    with pytest.raises(StartupError, match=f"{name} holds NaN"):
        engine.replace_model(bad)
    assert all(map(torch.equal, logits(target, NO_SLOT, NO_SLOT), logits(fresh, NO_SLOT, NO_SLOT)))
