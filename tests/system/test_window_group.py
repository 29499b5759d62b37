"""Models with sliding or recurrent layers, served from a cache that could not keep all their KV."""

import random

import pytest

from tests.support.checkpoints import random_family, save
from tests.support.engines import load
from tests.support.services import draft_info, eventually, scrape, target_info
from tests.support.workloads import assert_same_as_plain

SAMPLED = {"max_tokens": 40, "temperature": 0.8, "seed": 3, "ignore_eos": True}


def tokens(seed, count):
    return random.Random(seed).choices(range(1, 290), k=count)


def has_all_window_pages(info):
    return info.load.free_window_tokens == info.load.total_window_tokens > 0


@pytest.mark.parametrize("family", ["gemma4-small", "qwen3.5"])
def test_text_survives_hits_preemption_and_a_lost_target(services, brake, tmp_path, family):
    model = save(random_family(family), tmp_path)
    plain = services.gateway(services.target(model, enable_prefix_caching=False))
    sizes = load(model, max_num_batched_tokens=48).kv_sizes
    budget = sizes.context_bytes(512) + sizes.window_bytes * sizes.window.sequence_pages
    small = {"kv_cache_memory_bytes": budget, "max_num_batched_tokens": 48, "max_model_len": 512}
    assert budget < 512 // 32 * (sizes.full_bytes + sizes.window_bytes)
    target, draft = (
        services.target(model, **small),
        services.draft(model, dtype="bfloat16", **small),
    )
    client = services.gateway(target, draft, num_speculative_tokens=5)

    [first] = assert_same_as_plain(client, plain, [(tokens(0, 300), SAMPLED)])
    speculation = first.finish.speculation
    assert speculation.accepted_draft_tokens > 20  # It drafts for itself.
    turn = tokens(0, 300) + first.token_ids + tokens(1, 30)
    [second] = assert_same_as_plain(client, plain, [(turn, SAMPLED)])
    assert second.finish.cached_tokens == 339

    options = SAMPLED | {"max_tokens": 120, "logprobs": 1}
    crowd = [(tokens(seed, 220), options | {"echo": seed == 2}) for seed in range(2, 5)]
    assert_same_as_plain(client, plain, crowd)
    assert scrape(client.url)[("vllm:num_preemptions_total",)] > 0
    eventually(lambda: has_all_window_pages(target_info(target.address)))
    eventually(lambda: has_all_window_pages(draft_info(draft.address)))

    expected = plain.generate(turn, **options).wait().token_ids
    brake.engage()
    stream = client.generate(turn, **options)
    brake.allow(3)
    next(iter(stream))
    target.stop()
    brake.release()
    services.target(model, port=target.port, **small)
    assert stream.wait().token_ids == expected
