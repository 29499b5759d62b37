"""The parts of the common decoder that a family or an adapter builds on."""

from dataclasses import replace

import pytest
import torch

from draftwire_engine import models
from draftwire_engine.layers.linear import Linear
from draftwire_engine.models.llama import Llama
from draftwire_engine.parallel.shards import locate
from tests.engine.models.test_families import last_logits, tensors_of
from tests.support.checkpoints import random_family, random_llama, save
from tests.support.engines import load


class SplitLlama(Llama):
    """Each layer becomes two: one with only attention, and one with only the MLP."""

    def _configure(self):
        config = super()._configure()
        halves = [replace(x, has_mixer=first) for x in config.layers for first in (True, False)]
        return replace(config, layers=tuple(halves))

    def load_layer(self, loader, name, layer):
        whole = super().load_layer(loader, f"model.layers.{int(name[-1]) // 2}", layer)
        if layer.has_mixer:
            return replace(whole, mlp_norm=None, mlp=None)
        return replace(whole, input_norm=whole.mlp_norm, mixer=None, mlp_norm=None)


def test_a_layer_may_lack_its_mixer_or_its_mlp(tmp_path, monkeypatch):
    folder = save(random_llama(), tmp_path, corpus=None)
    expected = last_logits(folder)
    monkeypatch.setitem(models._FAMILIES, "LlamaForCausalLM", SplitLlama)
    engine = load(folder)
    assert (len(engine.config.layers), len(engine.cache.layers)) == (4, 2)
    assert torch.equal(last_logits(folder), expected)


@pytest.mark.parametrize("family", ["phi3", "deepseek", "qwen3.5", "qwen3-next", "gemma4-large"])
def test_a_linear_knows_which_stored_rows_make_each_output(tmp_path, monkeypatch, family):
    folder, linears, init = save(random_family(family), tmp_path, corpus=None), [], Linear.__init__

    def record(self, *parts, **options):
        init(self, *parts, **options)
        if not parts[-1].weight.is_meta:  # The model is first built without weights, to size it.
            linears.append(self)

    monkeypatch.setattr(Linear, "__init__", record)
    load(folder, kernels="reference")
    stored = {name: each.float() for name, each in tensors_of(folder).items() if each.ndim == 2}
    unseen = {name for name in stored if ".experts." not in name and "kv_b_proj" not in name}
    for linear in linears:
        for source, columns in linear.slices:
            _, part = locate((source.outputs, source.inputs))
            weight = stored[f"{source.module}.weight"][part][source.rows]
            assert torch.equal(linear(torch.eye(weight.shape[1]))[:, columns].T, weight)
            unseen.discard(f"{source.module}.weight")
    assert not unseen
