"""Some of the exact-text and fault tests again, on models that cache something other than KV.

Each model is the target and, slightly changed or as it is, the draft.
"""

import pytest

from tests.support.checkpoints import blurred, random_family, save
from tests.support.engines import load
from tests.support.services import Services, eventually, is_idle, scrape, target_info
from tests.support.workloads import assert_same_as_plain
from tests.system import test_exact_text, test_graph_limits, test_prefix_cache, test_replicas

MODELS = ["qwen3.5", "glm-5"]

pair = test_replicas.pair
capture, serve = test_graph_limits.capture, test_graph_limits.serve

test_cache_hits = test_prefix_cache.test_each_turn_reuses_the_answers_before_it
test_failover = test_replicas.test_streams_of_every_kind_outlive_their_target
test_on_graphs = test_graph_limits.test_requests_with_any_options_stay_on_graphs


@pytest.fixture(scope="module", params=MODELS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, family):
    return save(random_family(family), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def tiny_draft(tmp_path_factory, family):
    return save(blurred(random_family(family)), tmp_path_factory.mktemp("tiny-draft"))


@pytest.fixture(scope="module")
def shared(loop, family):
    services = Services(loop)
    yield services
    services.close()


@pytest.fixture(scope="module")
def target(shared, tiny):
    return shared.target(tiny)


@pytest.fixture(scope="module")
def self_draft(shared, tiny):
    return shared.draft(tiny, dtype="bfloat16")


@pytest.fixture(scope="module")
def plain(shared, tiny):
    return shared.gateway(shared.target(tiny, enable_prefix_caching=False))


def test_the_largest_trees_alone_and_in_a_batch(services, target, plain, tiny, tiny_draft):
    test_exact_text.test_alone_and_in_a_batch(services, target, plain, tiny, tiny_draft, "self", 62)


def test_a_draft_on_graphs_guesses_every_token_of_its_own(services, capture, target, plain, tiny):
    """Its passes have padded rows, and its chains cross pages. Any wrong state would show."""
    draft = services.draft(tiny, dtype="bfloat16", max_cudagraph_capture_size=16)
    client = services.gateway(target, draft, num_speculative_tokens=1)
    capture.replayed.clear()
    options = {"temperature": 1, "max_tokens": 71}
    requests = [([seed] * 20, options | {"seed": seed}) for seed in (1, 2, 3)]
    for answer in assert_same_as_plain(client, plain, requests):
        counts = answer.finish.speculation
        assert counts.accepted_draft_tokens == counts.proposed_draft_tokens > 30
    assert capture.replayed


def test_preemption(services, plain, tiny, self_draft):
    room = {"max_model_len": 192, "kv_cache_memory_bytes": load(tiny).kv_sizes.context_bytes(192)}
    target = services.target(tiny, **room)
    client = services.gateway(target, self_draft, num_speculative_tokens=4)
    options = {"temperature": 1, "max_tokens": 120, "ignore_eos": True}  # No two of them fit.
    requests = [([seed] * 20, options | {"seed": seed}) for seed in (1, 2, 3, 4)]
    assert_same_as_plain(client, plain, requests)
    assert scrape(client.url)[("vllm:num_preemptions_total",)]
    eventually(lambda: is_idle(target_info(target.address)))
