"""A drafter with hardware of its own works while the target does, and no token changes."""

import random

import pytest

from draftwire_draft.drafters import load_drafter, paged
from draftwire_engine.options import EngineOptions
from draftwire_gateway.policy.overlap import Overlap
from tests.support.drafters import Watched
from tests.support.services import draft_info, eventually, is_idle, scrape, target_info
from tests.support.workloads import any_request, assert_same_as_plain, mixed_requests

SAMPLED = {"max_tokens": 120, "temperature": 0.8, "seed": 1}


@pytest.fixture
def apart(monkeypatch):
    """The workers share this process, so the drafter has to lie, and its times mean nothing."""
    monkeypatch.setattr(paged, "processor_names", lambda device: ["another machine"])
    monkeypatch.setattr(Overlap, "note_ahead", lambda *given, hit: None)


def drafted_ahead(client):
    metrics = scrape(client.url)
    return [metrics["draftwire_drafted_ahead_total", outcome] for outcome in ("hit", "miss")]


def test_a_hit_takes_no_draft_hop(services, apart, target, plain, tiny_draft):
    drafter = Watched(load_drafter(tiny_draft, EngineOptions()))
    drafter.propose_ahead = drafter.propose_ahead  # The service looks without __getattr__.
    client = services.gateway(target, services.draft(drafter))
    [answer] = assert_same_as_plain(client, plain, [("fox", SAMPLED)])
    hits, misses = drafted_ahead(client)
    assert hits > misses
    hops = sum(bool(job.node_budget) for jobs in drafter.calls for job in jobs)
    assert hops <= misses + 1 < answer.finish.speculation.rounds / 2


@pytest.mark.parametrize("reason", ["same cores", "flag"])
def test_it_stays_off(request, services, target, tiny_draft, reason):
    if reason == "flag":
        request.getfixturevalue("apart")
    client = services.gateway(target, services.draft(tiny_draft), overlap=reason != "flag")
    assert client.generate("fox", **SAMPLED).wait().finish.speculation.accepted_draft_tokens
    assert drafted_ahead(client) == [0, 0]


def test_two_halves_take_turns_and_both_speculate(
    services, apart, monkeypatch, target, plain, tiny_draft
):
    monkeypatch.setattr(Overlap, "halves_pay", lambda self, requests, nodes: requests > 1)
    client = services.gateway(target, services.draft(tiny_draft))
    requests = [([seed], SAMPLED | {"seed": seed}) for seed in range(1, 9)]
    counts = [each.finish.speculation for each in assert_same_as_plain(client, plain, requests)]
    assert all(each.accepted_draft_tokens > 40 and not each.fallback_rounds for each in counts)
    passes = scrape(client.url)["draftwire_hop_seconds_count", "verify", "compute"]
    assert 3 < sum(each.rounds for each in counts) / passes <= 4.2


@pytest.mark.parametrize("nodes", [None, 6])
@pytest.mark.parametrize("halves", [False, True])
def test_any_requests_keep_their_text_and_free_their_pages(
    services, apart, monkeypatch, plain, tiny, tiny_draft, nodes, halves
):
    monkeypatch.setattr(Overlap, "halves_pay", lambda self, requests, _: halves and requests > 1)
    small = {"kv_cache_memory_bytes": 448 * 640}
    target, draft = services.target(tiny, **small), services.draft(tiny_draft, **small)
    client, rng = services.gateway(target, draft, num_speculative_tokens=nodes), random.Random(4)
    prefixes = [[1]]
    for count in (1, 1, 2, 3, 4, 12):
        assert_same_as_plain(client, plain, [any_request(rng, prefixes) for _ in range(count)])
    assert_same_as_plain(client, plain, mixed_requests(rng, 10))
    eventually(lambda: is_idle(target_info(target.address)) and is_idle(draft_info(draft.address)))
