"""The window group and its sizing, with each entry standing for the tokens that led to it."""

import random
from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest

from draftwire.tree import MAX_DRAFT_NODES
from draftwire.worker.sequence_table import Refusal
from draftwire_engine.kv_cache.page_pool import PagePool
from draftwire_engine.kv_cache.sizes import KvSizes
from draftwire_engine.kv_cache.window_pool import Window, WindowPool
from draftwire_engine.memory import Memory, plan_kv
from draftwire_engine.options import EngineOptions

SLIDING, RECURRENT = Window(70), Window(4, is_recurrent=True)
EOS = 999


def prefixes(tokens):
    return list(accumulate(tokens, lambda before, token: hash((before, token))))


class Entries:
    def __init__(self, pages):
        self.pages = [[None] * 32 for _ in range(pages)]

    def copy(self, source, goal):
        self.pages[goal] = list(self.pages[source])

    def hold(self, table, tokens, first):
        held = [entry for page in table for entry in self.pages[page]]
        return held[max(first, 0) : len(tokens)] == prefixes(tokens)[max(first, 0) :]


class Cache:
    def __init__(self, window, pages=999, window_pages=99, *, caching=True):
        self.window, self.full, self.windowed = window, Entries(pages), Entries(window_pages)
        self.windows = WindowPool(window, window_pages, 64, self.windowed.copy)
        self.pool = PagePool(pages, self.full.copy, caching=caching, windows=self.windows)

    def write(self, owner, tokens, start, nodes=0, accepted=0):
        """The last `accepted` tokens are nodes of a tree."""
        if (computed := self.pool.rewind(owner, start)) < start:
            raise Refusal.resend(computed)
        if not self.pool.reserve(owner, len(tokens) - accepted, scratch=nodes):
            return False
        assert self.holds(owner, tokens[:start])
        table, entries = self.pool.pages_of(owner), prefixes(tokens)
        for at in range(start, len(tokens) - accepted + nodes):
            entry = entries[at] if at < len(tokens) else "rejected"
            self.full.pages[table[at // 32]][at % 32] = entry
            if page := table.windowed[at // 32]:
                self.windowed.pages[page][at % 32] = entry
            else:
                assert self.window.is_recurrent
                assert at < len(tokens) - accepted
        self.pool.commit(owner, tokens[start:])
        return True

    def holds(self, owner, tokens):
        table, oldest = self.pool.pages_of(owner), len(tokens) + 1 - self.window.tokens
        for page in self.windows._empty:
            self.windowed.pages[page] = ["freed"] * 32
        return self.full.hold(table, tokens, 0) and self.windowed.hold(
            table.windowed, tokens, oldest // 32 * 32
        )

    def serve(self, prompt, answer=()):
        """Returns the cache hit, and the most window pages that it held."""
        hit, most = self.pool.restore("request", prompt[:-1], eos_token_ids={EOS}), 0
        ends = [
            *range(hit + 64, len(prompt), 64),
            *range(len(prompt), len(prompt) + len(answer) + 1, 5),
        ]
        for start, end in zip([hit, *ends], ends, strict=False):
            assert self.write("request", [*prompt, *answer][:end], start)
            most = max(most, sum(map(bool, self.pool.pages_of("request").windowed)))
        self.pool.release("request")
        return hit, most


def tokens(seed, count):
    return random.Random(seed).choices(range(999), k=count)


@pytest.mark.parametrize("window", [Window(33), SLIDING, RECURRENT], ids=str)
@pytest.mark.parametrize(
    ("pages", "window_pages", "caching"),
    [(60, 7, True), (12, 30, True), (40, 16, True), (40, 12, False)],
)
def test_every_row_reads_its_own_sequence_and_no_page_is_lost(window, pages, window_pages, caching):
    cache = Cache(window, pages, window_pages, caching=caching)
    rng, pool, held, seen, hits = random.Random(pages), cache.pool, {}, [[]], 0
    for _ in range(400):
        owner, action = rng.randrange(3), rng.random()
        if owner not in held:
            prompt = rng.choice(seen[-5:])
            prompt = prompt[: len(prompt) - rng.choice([0, 3, rng.randrange(200)])]
            promised = pool.cached_length(prompt)
            held[owner] = prompt[: pool.restore(owner, prompt)]
            assert len(held[owner]) <= promised
            hits += len(held[owner])
        elif action < 0.2 or len(held[owner]) > 300:
            pool.release(owner)
            seen.append(held.pop(owner))
        else:
            kept = held[owner]
            if action < 0.4:
                kept = kept[: len(kept) - rng.choice([1, 8, rng.randrange(99)])]
            nodes = rng.choice([0, rng.randrange(40)])
            accepted = rng.randint(0, nodes)
            new = kept + rng.choices([1, 2], [30, 1], k=rng.choice([1, 9, 90]) + accepted)
            try:
                held[owner] = new if cache.write(owner, new, len(kept), nodes, accepted) else kept
            except Refusal as refusal:
                held[owner] = kept[: refusal.num_computed_tokens]
        assert all(cache.holds(*each) for each in held.items())
    for owner in held:
        pool.release(owner)
    load = pool.usage()
    assert (load.free_kv_tokens, load.free_window_tokens) == (pages * 32, load.total_window_tokens)
    assert hits > 300 if caching else not hits
    assert cache.windowed.pages[0] == [None] * 32
    with pool.borrowed(pool.most_borrowed) as table:
        assert len({*table}) == len({*table.windowed} - {0}) == min(pages, window_pages - 1)


@pytest.mark.parametrize("window", [SLIDING, RECURRENT], ids=str)
def test_hits_come_at_the_end_of_a_prompt_or_an_answer_and_where_prompts_have_parted(window):
    cache, prompt, answer = Cache(window, window_pages=40), tokens(0, 1000), tokens(1, 300)
    assert cache.serve(prompt, answer) == (0, pytest.approx(window.sequence_pages, abs=1))
    cache.serve(tokens(9, 1300))  # It evicts all but the checkpoints.
    assert cache.serve(prompt)[0] == 999
    assert cache.serve(prompt[:-6] + tokens(2, 50))[0] == 994
    assert cache.serve(prompt + answer + tokens(3, 50))[0] == 1300
    assert cache.serve(prompt + answer[:150] + tokens(4, 50))[0] == 1024  # The prompt's last page.
    assert [cache.serve(prompt[:500] + tokens(seed, 200))[0] for seed in (5, 6)][1] == 500


@pytest.mark.parametrize("window", [Window(20), RECURRENT], ids=str)
@pytest.mark.parametrize(("shared", "own"), [(9, 500), (100, 3000), (1111, 900), (3000, 10)])
def test_a_second_prompt_hits_what_it_shares_in_a_cache_that_is_full(window, shared, own):
    cache, system = Cache(window, window_pages=36), tokens(0, shared)
    for seed in range(10, 50):
        cache.serve(tokens(seed, 40))
    cache.serve(system + tokens(1, own))
    hit, _ = cache.serve(system + tokens(2, 50))
    assert hit > shared / 2
    assert hit >= shared - own - 32


def full_cache(window, window_pages):
    cache = Cache(window, window_pages=window_pages)
    for seed in range(100, 100 + window_pages // 2):
        cache.serve(tokens(seed, 130))
    return cache


@pytest.mark.parametrize("window", [SLIDING, RECURRENT], ids=str)
def test_a_full_cache_keeps_all_of_a_prompt_that_fits_its_share(window):
    cache, prompt = full_cache(window, 80), tokens(0, 1000)
    cache.serve(prompt)
    assert all(cache.pool.cached_length(prompt[:end]) == end for end in range(0, 1000, 37))


def test_a_longer_prompt_is_thinned_out_evenly():
    cache, prompt = full_cache(RECURRENT, 80), tokens(0, 3000)
    cache.serve(prompt)
    assert max(end - cache.pool.cached_length(prompt[:end]) for end in range(0, 3000, 13)) < 4 * 32


@pytest.mark.parametrize("window", [SLIDING, RECURRENT], ids=str)
def test_the_end_of_a_system_prompt_outlasts_many_short_requests(window):
    cache, system = full_cache(window, 30), [*tokens(0, 1300), EOS, 1, 2, 3, 4]
    cache.serve(system + tokens(1, 1500))
    for seed in range(10, 40):
        cache.serve(tokens(seed, 30))
    assert cache.serve(system + tokens(2, 50))[0] == len(system)


def test_optional_pages_never_make_another_sequence_wait():
    cache, prompts = Cache(RECURRENT, window_pages=7), [tokens(seed, 500) for seed in range(6)]
    for owner, prompt in enumerate(prompts):  # They share one pass, and each needs one page.
        cache.pool.restore(owner, prompt)
        assert cache.pool.reserve(owner, len(prompt))
    held = [page for owner in range(6) for page in cache.pool.pages_of(owner).windowed if page]
    assert sorted(held) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("window", [SLIDING, RECURRENT], ids=str)
def test_a_prompt_hits_to_its_end_while_another_choice_decodes(window):
    for length in range(193, 223):
        cache, prompt = Cache(window), tokens(0, length)
        cache.pool.restore(0, prompt[:-1])
        for start in range(0, length, 50):
            cache.write(0, prompt[: start + 50], start)
        cache.write(0, [*prompt, 1], length)
        assert cache.pool.restore(1, prompt[:-1]) == length - 1
        assert cache.holds(1, prompt[:-1])


@pytest.mark.parametrize("window", [SLIDING, RECURRENT], ids=str)
def test_a_prompt_hits_anywhere_while_there_is_room(window):
    cache, prompt = Cache(window), tokens(0, 1000)
    cache.serve(prompt)
    assert all(cache.pool.cached_length(prompt[:end]) == end for end in range(0, 1000, 37))


def test_the_least_recently_used_checkpoint_goes_first():
    cache, prompts = Cache(RECURRENT, window_pages=5), [tokens(seed, 20) for seed in range(6)]
    for prompt in [*prompts[:4], prompts[0], *prompts[4:]]:
        cache.serve(prompt)
    assert [cache.pool.cached_length(each) for each in prompts] == [20, 0, 0, 20, 20, 20]


def test_a_recurrent_chunk_takes_no_pages_for_its_middle():
    cache = Cache(RECURRENT, window_pages=3)
    assert cache.write(0, tokens(0, 2048), 0)


def test_pages_that_a_sequence_will_need_again_are_not_offered_to_others():
    cache, prompt, offered = Cache(SLIDING), tokens(0, 300), set()
    for start, end in [(0, 200), *((at, at + 1) for at in range(200, 300))]:
        cache.write(0, prompt[:end], start)
        load = cache.pool.usage()
        offered.add(load.free_window_tokens)
    assert offered == {load.total_window_tokens - load.sequence_window_tokens}


def test_any_budget_is_kept_and_serves_the_longest_context_that_it_claims():
    rng = random.Random(0)
    for _ in range(2000):
        window = Window(rng.choice([4, 128, 1024, 20000]), rng.random() < 0.5)
        sizes = KvSizes(
            rng.choice([0, 1, 7]), rng.choice([1, 10, 500]), window, rng.randint(1, 4096)
        )
        length = rng.randint(1, 1 << rng.randint(5, 17))
        budget = max(int(sizes.context_bytes(length) * 2 ** rng.uniform(-2, 4)), 507)
        assert 0 < sizes.context_bytes(sizes.default_pages(budget, length) * 32) <= budget
        if budget < sizes.context_bytes(length):
            length = sizes.longest_pages(budget) * 32
            assert sizes.context_bytes(length) <= budget < sizes.context_bytes(length + 1)
        pages, window_pages = sizes.divide(budget, length)
        assert sizes.cache_bytes(pages, window_pages) <= budget
        assert pages * 32 >= length
        if window_pages:
            windows = WindowPool(window, window_pages, sizes.pass_rows, None)
            assert windows.promisable_pages >= window.sequence_pages


@pytest.mark.parametrize("length", [512, 1024, 8192, 32768])
def test_a_small_window_serves_as_many_sequences_as_one_group_would(length):
    """gpt-oss-120b's pages, in what an H100 has left."""
    sizes, budget = KvSizes(1_179_648, 1_179_648, Window(128), 2048), 10**10
    pages, window_pages = sizes.divide(budget, 131072)
    windows = WindowPool(sizes.window, window_pages, sizes.pass_rows, None)
    served = min(pages * 32 // length, windows.promisable_pages // sizes.window.sequence_pages)
    assert served >= budget // sizes.cache_bytes(length // 32, 0)


@pytest.mark.parametrize("gigabytes", [10, 25, 40])
@pytest.mark.parametrize("is_given", [False, True])
def test_the_default_context_leaves_the_window_group_its_share(gigabytes, is_given):
    """Gemma 4 31B's pages."""
    sizes, budget = KvSizes(2_621_440, 26_214_400, Window(1024), 2048), gigabytes * 10**9
    options = EngineOptions(kv_cache_memory_bytes=budget if is_given else None)
    fit = partial(plan_kv, memory=Memory(budget, 1), weight_bytes=0, sizes=sizes)
    plan, in_one_group = fit(options, max_positions=262144), budget // sizes.cache_bytes(1, 0)
    assert plan.window_pages > in_one_group * 0.6
    assert plan.max_model_len > in_one_group * 32
    asked = replace(options, max_model_len=65536)
    assert fit(asked, max_positions=262144).max_model_len == 65536


def test_a_lone_sequence_never_waits_in_the_smallest_cache():
    rng = random.Random(0)
    for _ in range(150):
        window = rng.choice([RECURRENT, Window(rng.randint(2, 300))])
        sizes = KvSizes(1, 10, window, rng.randint(1, 300))
        pages, window_pages = sizes.divide(sizes.context_bytes(1024), 1024)
        windows = WindowPool(window, window_pages, sizes.pass_rows, lambda *_: None)
        pool, text = PagePool(pages, lambda *_: None, caching=True, windows=windows), []
        for _ in range(3):
            text = text[: rng.randint(0, 1024)]
            held = pool.restore(0, text)
            text += rng.choices(range(999), k=1024 - len(text))
            while held < 1024:
                rows = rng.choice([sizes.pass_rows, rng.randint(1, sizes.pass_rows)])
                end = min(held + rows, 1024)
                nodes = min(sizes.pass_rows - rows, MAX_DRAFT_NODES, 1024 - end)
                assert pool.reserve(0, end, scratch=nodes)
                end += rng.randint(0, nodes)
                pool.commit(0, text[held:end])
                held = end
            pool.release(0)
            assert pool.usage().free_window_tokens >= pool.usage().sequence_window_tokens
