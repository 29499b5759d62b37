"""Replacing the weights of an engine that serves."""

import gc
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftwire.errors import StartupError
from draftwire_draft.heads import head_kind
from draftwire_draft.heads.loading import describe_head, load_head
from draftwire_engine import memory
from draftwire_engine.batch import NO_SLOT, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.hugging_face import HfCheckpoint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.lora.adapter import random_adapter
from draftwire_engine.options import EngineOptions
from tests.support.adapters import PROMPT, prompt_logits
from tests.support.checkpoints import (
    FAMILIES,
    MOE_FAMILIES,
    edit_json,
    edit_tensors,
    random_family,
    random_llama,
    save,
    trained,
)
from tests.support.engines import GREEDY, PLAIN, load, run, segment, step_by_step
from tests.support.heads import FIXTURES, SAVED_HEADS, TARGET


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(random_llama(), tmp_path_factory.mktemp("base"), corpus=None)


@pytest.fixture
def new(base, tmp_path):
    return trained(base, tmp_path / "new")


def assert_becomes_fresh(base, new, **options):
    engine, fresh = load(base, **options), load(new, **options)
    before = engine.numerics_id
    step_by_step(engine, PROMPT[:2])  # This records a tape.
    engine.replace_model(new)
    assert engine.numerics_id == fresh.numerics_id != before
    assert torch.equal(*(step_by_step(each, PROMPT[:2])[1] for each in (engine, fresh)))


@pytest.mark.parametrize("family", FAMILIES | MOE_FAMILIES)
def test_every_family_ends_up_as_if_freshly_started(tmp_path, family):
    base = save(random_family(family), tmp_path / "base", corpus=None)
    assert_becomes_fresh(base, trained(base, tmp_path / "new"))


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_matrices_are_swapped_or_copied_in_place(base, new, kernels, quantization):
    assert_becomes_fresh(base, new, kernels=kernels, quantization=quantization)


def test_random_weights_give_way_to_real_ones(base):
    engine = load(base, load_format="dummy")
    engine.replace_model(base)
    assert engine.numerics_id == load(base).numerics_id


def test_adapters_stay_and_no_kv_does(base, new):
    engine, fresh = load(base, enable_lora=True), load(new, enable_lora=True)
    adapter = random_adapter(engine.lora.shapes, 4)
    for each in (engine, fresh):
        each.set_adapter(0, adapter)
    for owner, prompt in enumerate([PROMPT, PROMPT[::-1]]):
        run(engine, segment(engine, owner, 0, prompt))
        engine.pool.commit(owner, prompt)
    engine.pool.release(0)
    assert engine.pool.cached_length(PROMPT)
    engine.replace_model(new)
    assert engine.pool.cached_length(PROMPT) == engine.pool.cached_length(PROMPT[::-1]) == 0
    assert engine.pool.rewind(1, len(PROMPT)) == 0
    assert torch.equal(prompt_logits(engine, 0), prompt_logits(fresh, 0))


def test_the_former_weights_are_freed_at_once(base, new, monkeypatch):
    def pack(self, weights):
        storages.append(weakref.ref((matrix := original(self, weights)).storage[0]))
        return matrix

    original, storages = CpuOps.pack, []
    monkeypatch.setattr(CpuOps, "pack", pack)
    engine, count = load(base), len(storages)
    gc.disable()
    try:
        engine.replace_model(new)
        assert [each() is None for each in storages] == [True] * count + [False] * count
    finally:
        gc.enable()


def edit_tensor(name, change):
    def spoil(folder, _):
        edit_tensors(folder, {name: change(load_file(folder / "model.safetensors")[name])})

    return spoil


def edit_config(**changes):
    return lambda folder, _: edit_json(folder / "config.json", **changes)


def write_meanwhile(folder, monkeypatch):
    monkeypatch.setattr(
        HfCheckpoint, "refuse_unread", lambda *_: os.utime(folder / "model.safetensors", (0, 0))
    )


def truncate_meanwhile(folder, monkeypatch):
    def pack(self, weights):
        os.truncate(folder / "model.safetensors", 0)
        return original(self, weights)

    original = CpuOps.pack
    monkeypatch.setattr(CpuOps, "pack", pack)


def preallocate(folder, _):
    size = (path := folder / "model.safetensors").stat().st_size
    os.truncate(path, size * 9 // 10)
    os.truncate(path, size)


def zero_bytes(start, count):
    def spoil(folder, _):
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
            file.write(bytes(count))

    return spoil


UP = "model.layers.0.mlp.up_proj.weight"
EMBEDDING, NORM = "model.embed_tokens.weight", "model.layers.1.input_layernorm.weight"
SPOILED = {
    "no such folder": lambda folder, _: shutil.rmtree(folder),
    "cut off": lambda folder, _: os.truncate(folder / "model.safetensors", 99_999),
    "seems half written": preallocate,
    "has a run of zeros": zero_bytes(32 * 4096, 4096),
    "model.norm.weight has a run of zeros": zero_bytes(-34, 34),
    f"{UP} has only zeros": edit_tensor(UP, torch.zeros_like),
    "cut off while it was being read": truncate_meanwhile,
    "changed while it was being read": write_meanwhile,
    "embed_tokens.weight holds NaN": edit_tensor(
        EMBEDDING, lambda x: x.index_fill(0, torch.tensor(329), torch.nan)
    ),
    "layernorm.weight holds NaN": edit_tensor(NORM, lambda x: x / 0),
    f"has no tensor {NORM}": edit_tensor(NORM, lambda _: None),
    "has shape": edit_tensor(NORM, lambda x: x[1:]),
    "overflow on a test prompt": edit_tensor(NORM, lambda x: x * 1e30),
    "vocab_size is 331, and was 330": edit_config(vocab_size=331),
    "layers has 1 entries": edit_config(num_hidden_layers=1),
    "rope_theta is 7": edit_config(rope_parameters={"rope_type": "default", "rope_theta": 7.0}),
    "dtype is float16": edit_config(dtype="float16"),
    "MB of host memory": lambda _, patch: patch.setattr(memory, "_free_host_memory", lambda _: 9),
}


@pytest.mark.parametrize("cause", SPOILED)
def test_after_a_refusal_the_old_weights_serve(base, new, monkeypatch, cause):
    engine = load(base)
    logits, numerics_id = prompt_logits(engine, NO_SLOT), engine.numerics_id
    SPOILED[cause](Path(new), monkeypatch)
    with pytest.raises(StartupError, match=cause):
        engine.replace_model(new)
    assert torch.equal(prompt_logits(engine, NO_SLOT), logits)
    del engine.numerics_id
    assert engine.numerics_id == numerics_id


def test_padding_pruning_and_the_first_weights_own_zeros_are_no_gap(tmp_path):
    base = save(random_family("qwen2"), tmp_path / "base", corpus=None)
    edit_tensor(UP, torch.zeros_like)(Path(base), None)
    tensors = load_file(Path(new := trained(base, tmp_path / "new"), "model.safetensors"))
    tensors[EMBEDDING][-30:] = tensors["model.layers.1.mlp.up_proj.weight"][10:40] = 0
    tensors["model.layers.1.mlp.down_proj.weight"][:, 10:60] = 0
    tensors["model.layers.1.self_attn.q_proj.bias"][:] = 0
    tensors["model.layers.1.self_attn.o_proj.weight"][:] = 0
    tensors["model.layers.0.mlp.down_proj.weight"][8:24, 32:64] = 0
    tensors["model.layers.0.self_attn.q_proj.bias"][-30:] = 0
    edit_tensors(new, tensors)
    assert_becomes_fresh(base, new)


def test_shards_of_two_saves_are_refused(base, tmp_path):
    def date(seconds, *paths):
        for path in paths:
            os.utime(path, (seconds, seconds))

    folder = save(random_llama(), tmp_path, corpus=None, max_shard_size="100KB")
    engine, (first, *others) = load(base), sorted(tmp_path.glob("*.safetensors"))
    date(100, *tmp_path.iterdir())
    date(200, tmp_path / "config.json", first)  # transformers has begun to save again.
    with pytest.raises(StartupError, match=f"{first.name} was rewritten"):
        engine.replace_model(folder)
    date(101, tmp_path / "config.json")  # A copy may write the files in any order.
    engine.replace_model(folder)
    date(300, *others)
    with pytest.raises(StartupError, match=f"{first.name} was not"):
        engine.replace_model(folder)
    date(300, first)
    engine.replace_model(folder)


def test_trying_new_weights_leaves_a_sequence_as_it_was(base, new):
    engine = load(base)
    expected = prompt_logits(engine, NO_SLOT)[-1]
    run(engine, segment(engine, 0, 0, PROMPT[:-1]))
    engine.pool.commit(0, PROMPT[:-1])
    engine.stage_model(new)
    engine.try_staged_model()
    assert torch.equal(run(engine, segment(engine, 0, len(PROMPT) - 1, PROMPT[-1:]))[0], expected)
    engine.take_staged_model()
    assert engine.numerics_id == load(new).numerics_id


def test_the_old_weights_serve_after_a_test_prompt_that_raises(base, new, monkeypatch):
    def probe(_):
        raise torch.OutOfMemoryError

    engine = load(base)
    expected = prompt_logits(engine, NO_SLOT)
    engine.stage_model(new)
    monkeypatch.setattr(engine, "probe", probe)
    with pytest.raises(torch.OutOfMemoryError):
        engine.try_staged_model()
    assert torch.equal(prompt_logits(engine, NO_SLOT), expected)


def test_a_setting_that_only_a_layer_holds_must_be_the_same_too(tmp_path):
    base = save(random_family("gemma3"), tmp_path / "base", corpus=None)
    edit_json(Path(new := trained(base, tmp_path / "new"), "config.json"), query_pre_attn_scalar=4)
    with pytest.raises(StartupError, match=r"mixer\.scale is 0\.5"):
        load(base).replace_model(new)


@pytest.mark.parametrize("name", SAVED_HEADS)
def test_a_head_follows_its_target(tmp_path, name):
    def opened(target):
        checkpoint = open_checkpoint(str(FIXTURES / name))
        return checkpoint, head_kind(checkpoint, options), open_checkpoint(target), options

    options, new = EngineOptions(kernels="reference"), trained(TARGET, tmp_path / "new")
    (kind, runtime), (_, fresh) = load_head(*opened(TARGET)), load_head(*opened(new))
    states = torch.randn(3, len(kind.state_layers) * kind.target.config.hidden_size)

    def guess(of):
        with of.pool.borrowed(64) as pages:
            batch = build_batch([Segment(pages, 0, [1, 2, 3], PLAIN, GREEDY)], of.device)
            return of.model.begin(batch, states, of.cache)[0].logits

    runtime.replace_weights(describe_head(*opened(new))[1])
    assert torch.equal(guess(runtime), guess(fresh))
