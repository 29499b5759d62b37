"""The numerics id changes with the bits, and with nothing else."""

import shutil
from dataclasses import replace

import pytest
import torch

from draftwire_engine.kernels.cpu.ops import CpuOps
from tests.support.checkpoints import edit_json, random_family, random_llama, save
from tests.support.engines import load

ROPE = {"rope_type": "default", "rope_theta": 500.0}


@pytest.mark.parametrize("family", ["mistral-mixed", "qwen3.5", "deepseek"])
def test_options_that_move_no_bit_leave_it(tmp_path, family):
    folder = save(random_family(family), tmp_path, corpus=None)
    options = [
        {},
        {"max_model_len": 1},
        {"max_model_len": 40, "kv_cache_memory_bytes": 1 << 21, "max_num_batched_tokens": 8},
        {"enable_prefix_caching": False, "exact": False},
    ]
    assert len({load(folder, **each).numerics_id for each in options}) == 1


@pytest.mark.parametrize("family", ["mistral-mixed", "qwen3.5", "deepseek"])
def test_what_the_cache_held_before_leaves_it(tmp_path, family):
    folder = save(random_family(family), tmp_path, corpus=None)
    used = load(folder, max_model_len=512, kv_cache_memory_bytes=1 << 22)
    for stack in used.cache.stacks:
        for stored in stack.tensors:
            stored.fill_(0.5)
    assert used.numerics_id == load(folder).numerics_id


def test_config_that_moves_no_bit_leaves_it(tmp_path):
    folder = save(random_llama(rope_parameters=ROPE), tmp_path, corpus=None)
    before = load(folder).numerics_id
    respelled = {"rope_theta": 500, "type": "default", "rope_type": "default"}
    edit_json(tmp_path / "config.json", max_position_embeddings=99, rope_parameters=respelled)
    assert load(folder).numerics_id == before
    edit_json(tmp_path / "config.json", model_type="mistral", sliding_window=None)
    edit_json(tmp_path / "config.json", architectures=["MistralForCausalLM"])
    assert load(folder).numerics_id == before


def test_what_acts_only_in_a_long_context_changes_it(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "llama_4_scaling_beta": 0.1}
    rope["original_max_position_embeddings"] = 8192
    first = save(random_family("ministral3", rope_parameters=rope), tmp_path / "0", corpus=None)
    changes = [
        {"sliding_window": 9000},
        {"sliding_window": 9001},
        {"rope_parameters": rope | {"llama_4_scaling_beta": 0.2}},
    ]
    ids = {load(first, max_model_len=16).numerics_id}
    for index, change in enumerate(changes, 1):
        folder = shutil.copytree(first, tmp_path / str(index))
        edit_json(folder / "config.json", **change)
        ids.add(load(str(folder), max_model_len=16).numerics_id)
    assert len(ids) == 1 + len(changes)


def test_a_change_to_attention_in_long_contexts_changes_it(tiny, monkeypatch):
    before, attend = load(tiny).numerics_id, CpuOps.attend

    def changed(ops, queries, batch, *rest, **named):
        out = attend(ops, queries, batch, *rest, **named)
        if batch.tree_starts.max() > 2048:
            ops.multiply(out, torch.tensor(1.01))
        return out

    monkeypatch.setattr(CpuOps, "attend", changed)
    assert load(tiny, max_model_len=16).numerics_id != before


def test_a_change_to_the_noise_changes_it(tiny, monkeypatch):
    before, top_tokens = load(tiny).numerics_id, CpuOps.top_tokens

    def changed(ops, logits, sampling, count):
        return top_tokens(ops, logits, replace(sampling, seeds=sampling.seeds + 1), count)

    monkeypatch.setattr(CpuOps, "top_tokens", changed)
    assert load(tiny).numerics_id != before
