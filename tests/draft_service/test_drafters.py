import random
from dataclasses import replace

import pytest

from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.tree import nodes_in
from draftwire.worker.sequence_table import SequenceKey, Update
from draftwire_draft.drafters import load_drafter
from draftwire_draft.interface import DraftJob, Thresholds
from draftwire_draft.trees.probs import probs_from
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.engine import Engine
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.options import EngineOptions
from tests.support.engines import CPU, GREEDY, load, segment


def job(token_ids, budget, *, start=0, sequence=1, sampling=GREEDY):
    return DraftJob(Update(SequenceKey(0, sequence), start, token_ids, sampling), budget)


def propose(drafter, *jobs):
    assert all(drafter.reserve(each) for each in jobs)
    return drafter.propose(jobs)


@pytest.fixture
def model(tiny):
    return load_drafter(tiny, EngineOptions(dtype="bfloat16"))


PENALIZED = SamplingOptions(
    adjustment=LogitsAdjustment(repetition_penalty=1.2, frequency_penalty=-0.1)
)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [GREEDY, SamplingOptions(0.9, 20, 0.95, seed=3), PENALIZED])
@pytest.mark.parametrize("budget", [1, 5, 16, 62])
@pytest.mark.parametrize("adapts", [True, False], ids=["on the host", "as in a graph"])
def test_each_node_has_the_probability_that_a_fresh_pass_gives_it(
    model, tiny, sampling, budget, adapts
):
    """A wrong mask, position, noise or penalty would lower acceptance and change no text."""
    rng, engine = random.Random(budget), load(tiny)
    model._adapts = adapts
    # The second repeats itself, so that lookup has something to copy.
    prompts = [rng.choices(range(300), k=30), rng.choices(range(3), k=61)]
    propose(model, *(job(each[:9], 5, sequence=i) for i, each in enumerate(prompts)))
    jobs = [
        job(p[9:], budget, start=9, sequence=i, sampling=sampling) for i, p in enumerate(prompts)
    ]

    for prompt, tree in zip(prompts, propose(model, *jobs), strict=True):
        assert 0 < len(tree) <= budget
        assert list(tree.probs) == sorted(tree.probs, reverse=True)
        masks, probs = tree.ancestor_masks(), (1, *tree.probs)
        for token, parent, prob in zip(tree.token_ids, tree.parents, tree.probs, strict=True):
            path = [tree.token_ids[node - 1] for node in nodes_in(masks[parent])[1:]]
            whole = [segment(engine, 0, 0, prompt + path, sampling=sampling)]
            batch = build_batch(whole, CPU)
            processor = LogitsProcessor(whole, [prompt + path], engine.config.vocab_size, CPU)
            logits = processor.apply(engine.logits(batch), batch)
            ids, scores = engine.ops.top_tokens(logits, batch.sampling, 8)
            share = probs_from(scores)[0, ids[0].tolist().index(token)]
            assert prob == pytest.approx(probs[parent] * float(share), rel=1e-4)


def test_a_sure_model_grows_a_chain_and_wastes_no_node_on_truncated_tokens(model):
    [tree] = propose(model, job([4, 5], 6, sampling=SamplingOptions(1, top_k=1)))
    assert tree.parents == (0, 1, 2, 3, 4, 5)


def test_a_copy_that_the_model_agrees_with_takes_one_pass(model, monkeypatch):
    sure = SamplingOptions(1, top_k=1, adjustment=LogitsAdjustment(logit_bias={7: 100}))
    passes, logits = [], Engine.logits
    monkeypatch.setattr(Engine, "logits", lambda *given: passes.append(1) or logits(*given))
    [copied] = propose(model, job([7] * 9, 5, sampling=sure))
    assert (copied.token_ids, len(passes)) == ((7,) * 5, 1)
    [grown] = propose(model, job([1, 2, 3], 5, sampling=sure, sequence=2))
    assert (grown.token_ids, len(passes)) == ((7,) * 5, 1 + 5)


def test_nodes_below_min_prob_fill_the_tree_and_get_no_pass(model):
    [tree] = propose(model, replace(job([1, 2, 3], 5), thresholds=Thresholds(1e-9, min_prob=0.99)))
    assert tree.parents == (0,) * 5


def test_release_returns_every_page(model):
    propose(model, job([1] * 40, 8), job([2] * 70, 0, sequence=2))
    assert model.load().free_kv_tokens < model.load().total_kv_tokens
    for sequence in (1, 2):
        model.release(SequenceKey(0, sequence))
    assert model.load().free_kv_tokens == model.load().total_kv_tokens
