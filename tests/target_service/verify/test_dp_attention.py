"""Data-parallel attention on gloo. The ranks are threads here, and processes in tests/system."""

import random
from dataclasses import replace

import pytest
import torch

from draftwire.errors import StartupError
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kv_cache.page_pool import PagePool
from draftwire_engine.kv_cache.rank_pools import RankPools
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import device
from draftwire_target import parallel
from draftwire_target.verify.dp_attention import new_verifier
from draftwire_target.verify.hidden_states import HiddenStateReader
from tests.support.checkpoints import random_family, save
from tests.support.engines import F32_KERNELS, PLAIN, random_tree, segment
from tests.support.graphs import Capture
from tests.target_service.test_tensor_parallel import (
    PROMPT,
    RankThreads,
    assert_agrees_with_transformers,
)


@pytest.fixture
def spread(monkeypatch):
    """Returns rank 0's engine and verifier."""
    started, threads = [], torch.get_num_threads()

    def start(module, size, environment):
        started.append(RankThreads(size))
        return started[-1]

    def spread(folder, size, dp_attention=True, **options):
        options = EngineOptions(kernels=F32_KERNELS, max_model_len=128, **options)
        with parallel.leading_engine(
            open_checkpoint(folder), options, size, dp_attention
        ) as engine:
            return engine, new_verifier(engine)

    monkeypatch.setattr(parallel, "RankProcesses", start)
    yield spread
    for each in started:
        each.close()
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save(random_family("deepseek"), tmp_path_factory.mktemp("deepseek"))


def placed(engine, owner, start, token_ids, tree=PLAIN):
    made = segment(engine, owner, start, token_ids, tree)
    return replace(made, rank=engine.pool.rank_of(owner))


@pytest.mark.parametrize("family", ["deepseek", "glm-5", "gpt-oss", "qwen3.5-moe"])
def test_a_row_has_the_same_bits_on_any_rank_beside_idle_and_busy_ones(spread, tmp_path, family):
    folder = save(random_family(family), tmp_path, corpus=None)
    engine, verifier = target = spread(folder, 3)
    assert_agrees_with_transformers(target, folder)
    engine.pool.release(0)
    tree = random_tree(random.Random(0), 5, 330)
    copies = [placed(engine, owner, 0, PROMPT, tree) for owner in range(3)]
    assert [each.rank for each in copies] == [0, 1, 2]
    chunk = placed(engine, "chunk", 0, PROMPT[::-1] * 2, tree=None)

    [expected] = verifier.verify(copies[:1])
    for batch in ([copies[1]], [copies[2], chunk], [copies[2], copies[0], chunk, copies[1]]):
        for each, output in zip(batch, verifier.verify(batch), strict=True):
            if each is not chunk:
                assert torch.equal(output.logits, expected.logits)
                assert output.token_ids == expected.token_ids


def test_all_ranks_take_the_graph_of_the_busiest_or_none(spread, deepseek, monkeypatch):
    capture = Capture()
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    engine, verifier = spread(deepseek, 3, max_cudagraph_capture_size=4)
    trees = PLAIN, TokenTree.chain([7, 8], [1, 1]), TokenTree.chain([7] * 4, [1] * 4)
    step, small, large = (placed(engine, i, 0, [5], tree) for i, tree in enumerate(trees))
    expected = verifier.verify([large])[0].logits[0]
    for batch, rows in (([step], [1] * 3), ([step, small], [4] * 3), ([step, large], [])):
        capture.replayed.clear()
        outputs = verifier.verify(batch)
        assert all(torch.equal(each.logits[0], expected) for each in outputs)
        assert {each.on_graph for each in outputs} == {bool(rows)}
        assert [size for _, size in capture.replayed] == rows


def test_a_head_gets_the_states_and_kv_of_the_sequences_own_rank(spread, tmp_path):
    folder, aux_hidden_states = save(random_family("gemma4-moe"), tmp_path, corpus=None), []
    for size in (1, 2):
        engine, verifier = spread(folder, size, dp_attention=size > 1)
        spec = common_pb2.AuxSpec(state_layers=[1, 2], kv_layers=[0, 1])
        reader, message = HiddenStateReader(engine, verifier, spec), common_pb2.AuxHiddenStates()
        other, prompt = placed(engine, 0, 0, [9] * 4), placed(engine, 1, 0, PROMPT[::14])
        assert prompt.rank == size - 1
        reader.write([(prompt, verifier.verify([other, prompt])[1], message)])
        aux_hidden_states.append(torch.frombuffer(bytearray(message.rows), dtype=torch.bfloat16))
    torch.testing.assert_close(*aux_hidden_states, rtol=0.02, atol=0.01)


def test_what_it_cannot_split_is_refused(spread, tiny, deepseek):
    with pytest.raises(StartupError, match=r"splits only experts, and .* has none"):
        spread(tiny, 2)
    with pytest.raises(StartupError, match="--tensor-parallel-size of 2 or more"):
        spread(deepseek, 1)


def test_a_sequence_goes_to_the_emptiest_rank_unless_its_prefix_repays_another():
    pool = RankPools([PagePool(8, lambda *_: None, caching=True) for _ in range(3)])

    def start(owner, prompt):
        return pool.restore(owner, prompt), pool.rank_of(owner)

    # A prompt counts before any of it has run.
    assert [start(i, [i] * size) for i, size in enumerate((200, 99, 40))] == [
        (0, rank) for rank in range(3)
    ]
    assert pool.usage().longest_free_kv_tokens == 256 - 41
    assert pool.reserve(1, 99)
    pool.commit(1, [1] * 99)
    assert start("long hit", [1] * 100) == (96, 1)
    assert start("short hit", [1] * 32) == (0, 2)
    pool.release("long hit")
    pool.release("short hit")
    assert start("no room beside its prefix", [1] * 200) == (0, 2)
