"""The programs and scratch memory that attention takes at real models' shapes."""

from math import prod

import pytest
import torch

from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.kernels.triton import attention, attention_blocks, launch
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, LayerCache
from draftwire_target.checks.kernels.cached import context_for
from tests.support.engines import GREEDY, PLAIN

META, CONTEXT = torch.device("meta"), 32768
# Query heads, KV heads, the values' size, and how much longer a key is.
MODELS = {
    "Llama-3.1-8B": (32, 8, 128, 0),
    "Llama-3.1-70B on 8 ranks": (8, 1, 128, 0),
    "SmolLM2-135M": (9, 3, 64, 0),
    "Qwen3-30B-A3B": (32, 4, 128, 0),
    "Qwen3.5-27B": (24, 4, 256, 0),
    "gpt-oss": (64, 8, 64, 0),
    "Gemma 4": (8, 1, 512, 0),
    "DeepSeek V3": (128, 1, 512, 64),
    "DeepSeek V3 on 8 ranks": (16, 1, 512, 64),
    "Kimi K2": (64, 1, 512, 64),
    "Kimi K2 on 8 ranks": (8, 1, 512, 64),
}
LATENT = {name: each for name, each in MODELS.items() if each[3]}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@pytest.fixture(autouse=True, params=[True, False], ids=["Hopper", "others"])
def on_hopper(request, monkeypatch):
    monkeypatch.setattr(attention_blocks, "is_hopper", lambda _: request.param)
    return request.param


def chain(nodes):
    return TokenTree((0,) * nodes, tuple(range(nodes)), (1,) * nodes)


def cache_of(model):
    _, kv_heads, dim, rope = model
    keys = torch.empty(1, kv_heads, PAGE_TOKENS, dim + rope, device=META)
    return LayerCache(keys, keys[..., :dim])


def launches(monkeypatch, model, *segments):
    heads, _, dim, rope = model
    made, pages = [], range(CONTEXT // PAGE_TOKENS + 2)
    monkeypatch.setattr(launch, "launch", lambda _, *given, **named: made.append((*given, named)))
    batch = build_batch([Segment(pages, *each, GREEDY) for each in segments], META)
    queries = torch.empty(len(batch.token_ids), heads, dim + rope, device=META)
    attention.attend(queries, batch, cache_of(model))
    return made


@every_model
def test_one_long_request_fills_the_gpu(monkeypatch, model):
    (grid, *_, settings), _ = launches(monkeypatch, model, (CONTEXT, [0], PLAIN))
    assert prod(grid) >= 128
    shape = settings["SHAPE"]
    assert grid[2] * shape.run * shape.block <= CONTEXT, "some of the programs have no block"


@every_model
def test_a_trees_tiles_have_programs_of_their_own(monkeypatch, model):
    (grid, *_, settings), _ = launches(monkeypatch, model, (CONTEXT, [0], chain(15)))
    tiles = -(-16 * settings["SHAPE"].group // settings["SHAPE"].tile)
    assert grid[0] == tiles or prod(grid) >= 1024


@every_model
def test_a_prompt_beside_a_tree_saves_few_states_at_a_time(monkeypatch, model):
    made = launches(monkeypatch, model, (0, [0] * 2044, None), (CONTEXT, [0], chain(3)))
    assert max(sums.nbytes for _, _, sums, *_ in made[::2]) <= 256 << 20
    assert sum(grid[0] for grid, *_ in made[1::2]) == 2048


@pytest.mark.parametrize("model", LATENT.values(), ids=LATENT)
def test_a_tree_and_a_chunk_share_their_reads_of_a_latent_cache(monkeypatch, model, on_hopper):
    """On 8 ranks, four of DeepSeek's rows share a read on Hopper, and two elsewhere."""
    heads, pairs_per_read = model[0], 64 if on_hopper else 32
    ((tiles, groups, _), *_), *_ = launches(monkeypatch, model, (CONTEXT, [0], chain(7)))
    assert tiles * groups == 8 * heads / pairs_per_read
    [(grid, *_)] = launches(monkeypatch, model, (CONTEXT - 512, [0] * 512, None))
    assert prod(grid) == 512 * heads / pairs_per_read


@every_model
def test_the_start_up_check_reaches_a_splits_second_turn(monkeypatch, model):
    (*_, settings), _ = launches(monkeypatch, model, (CONTEXT, [0], PLAIN))
    shape = settings["SHAPE"]
    assert context_for(model[0], cache_of(model), 0) > shape.splits * shape.run * shape.block
