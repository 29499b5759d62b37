"""Models with sliding or recurrent layers, served from a cache that could not keep all their KV."""

import random
from unittest.mock import patch

import pytest

from draftwire_engine.kv_cache.sizes import KvSizes
from tests.support.checkpoints import random_family, save
from tests.support.engines import load
from tests.support.services import Services, draft_info, eventually, scrape, target_info
from tests.support.workloads import assert_same_as_plain, outcome, plain_outcome

SAMPLED = {"max_tokens": 24, "temperature": 0.8, "seed": 3, "ignore_eos": True}
SLIDING = pytest.mark.parametrize("model", ["mistral-mixed"], indirect=True)


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    return save(random_family(request.param), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(loop, model):
    services = Services(loop)
    with patch.object(KvSizes, "divide", return_value=(16, 0)):
        target = services.target(model, enable_prefix_caching=False)
    yield services.gateway(target)
    services.close()


def tokens(seed, count):
    return random.Random(seed).choices(range(1, 290), k=count)


def has_all_window_pages(info):
    return info.load.free_window_tokens == info.load.total_window_tokens > 0


def requests_in(client):
    metrics = scrape(client.url)
    return metrics[("vllm:num_requests_running",)] + metrics[("vllm:num_requests_waiting",)]


def preemptions(client):
    return scrape(client.url)[("vllm:num_preemptions_total",)]


@SLIDING
def test_a_gateway_admits_by_the_window_group(services, brake, model, plain):
    with patch.object(KvSizes, "divide", return_value=(99, 10)):
        client = services.gateway(services.target(model, max_num_batched_tokens=64))
    brake.engage()
    prompts = [tokens(seed, 30) for seed in range(6)]
    answers = [client.generate(each, **SAMPLED) for each in prompts]
    eventually(lambda: requests_in(client) == len(prompts))
    brake.release()
    for answer, prompt in zip(answers, prompts, strict=True):
        assert outcome(answer.wait()) == plain_outcome(plain, prompt, SAMPLED)
    assert preemptions(client) == 0


@SLIDING
def test_a_draft_takes_a_prompt_from_a_target_with_longer_passes(services, model, plain):
    least = load(model).kv_sizes.context_bytes(512)
    draft = services.draft(model, dtype="bfloat16", kv_cache_memory_bytes=least, max_model_len=512)
    target = services.target(model, max_num_batched_tokens=512)
    client = services.gateway(target, draft, num_speculative_tokens=5)
    [answer] = assert_same_as_plain(client, plain, [(tokens(0, 470), SAMPLED)])
    assert answer.finish.speculation.accepted_draft_tokens > 8


@pytest.mark.parametrize("model", ["mistral-mixed", "qwen3.5", "nemotron-h"], indirect=True)
def test_a_second_request_hits_its_system_prompt_in_a_full_cache(services, model, plain):
    with patch.object(KvSizes, "divide", return_value=(999, 32)):
        client = services.gateway(services.target(model, max_num_batched_tokens=64))
    short = SAMPLED | {"max_tokens": 3}

    def serve_others(seeds):
        for seed in seeds:
            client.generate(tokens(seed, 300), **short).wait()

    def check_hit(first, prompt):
        [second] = assert_same_as_plain(client, plain, [(prompt, short)])
        pairs = zip(first.start.prompt_token_ids, second.start.prompt_token_ids, strict=False)
        shared = next(at for at, (ours, theirs) in enumerate(pairs) if ours != theirs)
        assert second.finish.cached_tokens == shared >= 150

    serve_others(range(10, 22))
    first = client.generate(tokens(0, 150) + tokens(1, 170), **short).wait()
    check_hit(first, tokens(0, 150) + tokens(2, 20))

    # The end of a chat's first message stays cached while other prompts come and go.
    system = {"role": "system", "content": "0123456789" * 20}
    first = client.generate([system, {"role": "user", "content": "1" * 230}], **short).wait()
    serve_others(range(22, 25))
    check_hit(first, [system, {"role": "user", "content": "2"}])


@pytest.mark.parametrize("model", ["mistral-mixed", "qwen3.5"], indirect=True)
def test_text_survives_hits_preemption_and_a_lost_target(services, brake, model, plain):
    sizes = load(model, max_num_batched_tokens=48).kv_sizes
    budget = sizes.context_bytes(512) + sizes.window_bytes * sizes.window.sequence_pages
    small = {"kv_cache_memory_bytes": budget, "max_num_batched_tokens": 48, "max_model_len": 512}
    assert budget < sizes.cache_bytes(512 // 32, 0)
    target = services.target(model, **small)
    draft = services.draft(model, dtype="bfloat16", **small)
    client = services.gateway(target, draft, num_speculative_tokens=5)

    [first] = assert_same_as_plain(client, plain, [(tokens(0, 200), SAMPLED)])
    assert first.finish.speculation.accepted_draft_tokens > 8  # It drafts for itself.
    turn = tokens(0, 200) + first.token_ids + tokens(1, 30)
    [second] = assert_same_as_plain(client, plain, [(turn, SAMPLED)])
    assert second.finish.cached_tokens == 223
    # The first prompt to part from the others leaves a checkpoint there.
    for seed in (2, 3):
        prompt = tokens(0, 100) + tokens(seed, 40)
        [answer] = assert_same_as_plain(client, plain, [(prompt, SAMPLED | {"max_tokens": 2})])
    assert answer.finish.cached_tokens == 100

    options = SAMPLED | {"max_tokens": 90, "logprobs": 1}
    with patch("draftwire_gateway.core.scheduler._KV_HEADROOM_TOKENS", 0):
        crowd = [(tokens(seed, 215), options | {"echo": seed == 4}) for seed in (4, 5)]
        assert_same_as_plain(client, plain, crowd)
    assert preemptions(client)
    eventually(lambda: has_all_window_pages(target_info(target.address)))
    eventually(lambda: has_all_window_pages(draft_info(draft.address)))

    brake.engage()
    stream = client.generate(tokens(0, 200), **SAMPLED)
    brake.allow(5)
    next(iter(stream))
    target.stop()
    brake.release()
    services.target(model, port=target.port, **small)
    assert stream.wait().token_ids == first.token_ids
