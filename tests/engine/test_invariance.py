"""A position's logits are bitwise equal however they are computed."""

import random

import pytest
import torch

from draftwire.tree import nodes_in
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.kernels.cpu import _native
from draftwire_engine.kernels.cpu.threads import claim_threads
from tests.support.checkpoints import FAMILIES, SMOL, random_family, save
from tests.support.engines import load, random_tree, run, segment, step_by_step


@pytest.fixture
def engine(tiny, kernels):
    return load(tiny, kernels=kernels)


def tokens(rng, count):
    return [rng.randrange(300) for _ in range(count)]


def prefill_in_chunks(engine, rng, owner, token_ids):
    start = 0
    while start < len(token_ids):
        chunk = token_ids[start : start + rng.randint(1, 50)]
        run(engine, segment(engine, owner, start, chunk, tree=None))
        start += len(chunk)


def check_trees_in_a_batch(engine, rng, *, sequences, longest, most_nodes):
    cases = []
    for owner in range(sequences):
        prompt = tokens(rng, rng.randint(1, longest))
        held = rng.randrange(len(prompt))
        prefill_in_chunks(engine, rng, owner, prompt[:held])
        tree = random_tree(rng, rng.randint(0, most_nodes), 300)
        cases.append((prompt, tree, segment(engine, owner, held, prompt[held:], tree)))
    bystander = segment(engine, "bystander", 0, tokens(rng, 9), tree=None)
    logits = iter(run(engine, bystander, *(each for _, _, each in cases)))

    for prompt, tree, _ in cases:
        for position, token in enumerate(prompt[:-1]):
            run(engine, segment(engine, "plain", position, [token]))
        for mask in tree.ancestor_masks():
            path = [prompt[-1], *(tree.token_ids[node - 1] for node in nodes_in(mask)[1:])]
            for position, token in enumerate(path, start=len(prompt) - 1):
                [expected] = run(engine, segment(engine, "plain", position, [token]))
            assert torch.equal(next(logits), expected)


@pytest.mark.parametrize("seed", range(3))
def test_every_node_of_any_tree_in_any_batch_equals_plain_steps(engine, seed):
    check_trees_in_a_batch(engine, random.Random(seed), sequences=4, longest=140, most_nodes=62)


def test_so_does_every_node_in_int8(tiny, kernels):
    engine = load(tiny, kernels=kernels, quantization="int8")
    check_trees_in_a_batch(engine, random.Random(0), sequences=3, longest=70, most_nodes=20)
    assert engine.numerics_id != load(tiny, kernels=kernels).numerics_id


@pytest.mark.parametrize("family", FAMILIES)
def test_so_does_every_node_in_the_other_families(tmp_path, family):
    engine = load(save(random_family(family), tmp_path, corpus=None))
    check_trees_in_a_batch(engine, random.Random(2), sequences=3, longest=120, most_nodes=40)


def test_so_does_every_node_on_a_real_model():
    engine = load(SMOL, max_model_len=256)
    check_trees_in_a_batch(engine, random.Random(1), sequences=2, longest=70, most_nodes=9)


def test_prefill_of_every_length_equals_plain_steps(engine):
    prompt = tokens(random.Random(0), 70)
    for length, expected in enumerate(step_by_step(engine, prompt), start=1):
        assert torch.equal(run(engine, segment(engine, 0, 0, prompt[:length]))[0], expected)


def test_any_kept_path_continues_as_plain_steps_would(engine):
    rng = random.Random(0)
    prompt, tree = tokens(rng, 28), random_tree(rng, 20, 300)
    for mask in tree.ancestor_masks():
        batch = build_batch([segment(engine, 0, 0, prompt, tree)], engine.device)
        engine.logits(batch)
        engine.keep_paths(batch, torch.tensor([mask]))
        kept = prompt + [tree.token_ids[node - 1] for node in nodes_in(mask)[1:]]
        [logits] = run(engine, segment(engine, 0, len(kept), [5]))
        assert torch.equal(logits, step_by_step(engine, [*kept, 5])[-1])


def test_the_number_of_threads_changes_nothing():
    engine, prompt, threads = load(SMOL, max_model_len=64), list(range(40)), claim_threads()
    results = []
    try:
        for count in (1, 2, 5):
            _native.set_thread_count(count)
            results.append(run(engine, segment(engine, 0, 0, prompt)))
    finally:
        _native.set_thread_count(threads)
    assert all(torch.equal(results[0], each) for each in results[1:])
