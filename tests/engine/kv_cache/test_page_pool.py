"""The pool and its prefix cache, with each KV entry standing for the tokens that led to it."""

import random

import pytest

from draftwire.worker.sequence_table import Refusal
from draftwire_engine.kv_cache.page_pool import PagePool


class Cache:
    def __init__(self, pages):
        self.entries = [[None] * 32 for _ in range(pages)]
        self.pool = PagePool(pages, self.copy, caching=True)

    def copy(self, source, goal):
        self.entries[goal] = list(self.entries[source])

    def write(self, owner, tokens, start):
        if (computed := self.pool.rewind(owner, start)) < start:
            raise Refusal.resend(computed)
        if not self.pool.reserve(owner, len(tokens)):
            return False
        for at in range(start, len(tokens)):
            self.entries[self.pool.pages_of(owner)[at // 32]][at % 32] = tokens[: at + 1]
        self.pool.commit(owner, tokens[start:])
        return True

    def holds(self, owner, tokens):
        pages = self.pool.pages_of(owner)
        return all(
            self.entries[pages[at // 32]][at % 32] == tokens[: at + 1] for at in range(len(tokens))
        )


@pytest.mark.parametrize("pages", [3, 8, 30])
def test_every_sequence_always_sees_its_own_kv_and_no_page_is_lost(pages):
    rng, cache, held, seen, hits = random.Random(pages), Cache(pages), {}, [[]], 0
    for _ in range(1500):
        owner, action = rng.randrange(4), rng.random()
        if owner not in held:
            tokens = rng.choice(seen[-9:])[: rng.randrange(150)]
            held[owner] = tokens[: cache.pool.restore(owner, tokens)]
            hits += len(held[owner])
        elif action < 0.3:
            cache.pool.release(owner)
            seen.append(held.pop(owner))
        else:
            kept = held[owner][: rng.randrange(150) if action < 0.45 else None]
            tokens = kept + rng.choices([1, 2], k=rng.randint(1, 40))
            try:
                held[owner] = tokens if cache.write(owner, tokens, len(kept)) else kept
            except Refusal as refusal:
                held[owner] = kept[: refusal.num_computed_tokens]
        assert all(cache.holds(*each) for each in held.items())
    for owner in held:
        cache.pool.release(owner)
    assert (cache.pool.usage().free_kv_tokens, hits > 1000) == (pages * 32, True)
    assert cache.pool.reserve("all", pages * 32)
    assert sorted(cache.pool.pages_of("all")) == list(range(pages))


def test_a_hit_is_exact_to_the_token_and_the_oldest_tail_is_evicted_first():
    cache, old, new = Cache(5), [1] * 70, [2] * 40
    for tokens in (old, new):
        cache.write("writer", tokens, 0)
        cache.pool.release("writer")
    assert cache.pool.usage().cached_kv_tokens == 160
    assert cache.pool.restore("reader", [*new[:37], 9]) == 37
    assert cache.pool.restore("reader", old) == 64


@pytest.mark.parametrize("length", [5, 32, 70])
def test_a_requests_other_choices_copy_the_prompts_last_page_from_the_first(length):
    cache, prompt = Cache(9), list(range(length))
    cache.write("first", [*prompt, 7, 7], 0)
    assert cache.pool.cached_length(prompt, salt=1) == 0
    assert cache.pool.restore("second", prompt) == length
    cache.write("second", [*prompt, 8], length)
    assert cache.holds("first", [*prompt, 7, 7])
    assert cache.holds("second", [*prompt, 8])
