"""Drafting for a tree's outcomes before the target has decided it."""

import random
from dataclasses import replace

import pytest

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_draft.drafters import load_drafter
from draftwire_draft.drafters.interface import Ahead, Price
from draftwire_draft.outcomes import likeliest_outcomes
from draftwire_engine.options import EngineOptions
from tests.draft_service.test_drafters import job, propose

SAMPLED = SamplingOptions(0.9, seed=3)


def test_outcomes_worked_by_hand():
    children = [{1: 0.6, 2: 0.3, 3: 0.1}, {4: 0.7, 5: 0.3}, {6: 1.0}]
    tree = TokenTree((1, 4), (0, 1), (0.5, 0.5))
    assert likeliest_outcomes(tree, children, 9) == [(1, 4, 6), (2,), (1, 5), (3,)]
    assert likeliest_outcomes(tree, children, 2) == [(1, 4, 6), (2,)]


@pytest.mark.parametrize("length", [5, 31, 32, 33, 62])
def test_a_tree_drafted_ahead_is_the_one_that_would_be_drafted_later(tiny, length):
    early, late = (load_drafter(tiny, EngineOptions()) for _ in range(2))
    early._searches = late._searches = False  # A search's passes depend on the rest of its batch.
    prompt = random.Random(length).choices(range(300), k=length)
    [tree] = propose(early, job(prompt, 7, sampling=SAMPLED))
    last = job(prompt[-1:], 7, start=length - 1, sampling=SAMPLED)
    asked = replace(last, ahead=Ahead(tree, 6))
    assert early.reserve(asked)
    free = early.load().free_kv_tokens
    [trees] = early.propose_ahead([asked])

    assert (len(trees), early.load().free_kv_tokens) == (6, free)
    for path, foreseen in trees.items():
        assert [foreseen] == propose(late, job([*prompt, *path], 7, sampling=SAMPLED))
    # The branches have left the sequence's own KV as it was.
    assert propose(early, job(list(path), 7, start=length, sampling=SAMPLED)) == [foreseen]


def test_outcomes_that_find_no_pages_are_left_out(tiny):
    drafter = load_drafter(tiny, EngineOptions(kv_cache_memory_bytes=448 * 192, max_model_len=64))
    asked = replace(job([1, 2, 3], 3), ahead=Ahead(TokenTree.chain([5] * 9, [0.5] * 9), 64))
    assert drafter.reserve(asked)
    pages = drafter.load().free_kv_tokens // 32
    assert 0 < len(drafter.propose_ahead([asked])[0]) <= pages < 8


def test_a_price_ends_the_search_and_a_least_chance_trims_it(tiny):
    drafter, asked = load_drafter(tiny, EngineOptions()), job([1, 2, 3], 20, sampling=SAMPLED)
    free, dear, choosy = (
        propose(drafter, replace(asked, price=price))[0]
        for price in (Price(), Price(tokens_per_second=1e9), Price(least_chance=0.2))
    )
    assert max(free.parents) > max(dear.parents) == 0
    assert min(free.chances) < 0.2 < min(choosy.chances)
