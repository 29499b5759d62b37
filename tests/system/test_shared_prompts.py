"""A second request hits a shared system prompt, in models that do not keep all of a prompt's KV."""

import pytest

from tests.support.checkpoints import random_family, save
from tests.support.engines import load
from tests.support.workloads import assert_same_as_plain
from tests.system.test_prefix_cache import tokens, user

WINDOWED = {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]}
MODELS = {"qwen3.5": {}, "nemotron-h": {}, "mistral-mixed": WINDOWED}
SHORT = {"max_tokens": 3}


@pytest.mark.parametrize("family", MODELS)
def test_the_second_request_hits(services, tmp_path, family):
    model = random_family(family, max_position_embeddings=2048, **MODELS[family])
    folder = save(model, tmp_path)
    plain = services.gateway(services.target(folder, enable_prefix_caching=False))
    client = services.gateway(services.target(folder))
    for seed, length in enumerate((5, 70, 333)):
        system = tokens(seed, length)
        client.generate([*system, 291, *tokens(7, 200)], **SHORT).wait()
        [second] = assert_same_as_plain(client, plain, [([*system, 292, 1, 2], SHORT)])
        assert second.finish.cached_tokens == length

    system = {"role": "system", "content": "Be brief. " * 30}
    client.generate([system, user("Why? " * 40)], **SHORT).wait()
    second, third = (client.generate([system, user(each)], **SHORT).wait() for each in "AB")
    assert second.finish.cached_tokens == third.finish.cached_tokens > 200

    # Here a prompt has more pages than the window group, which earlier requests have filled.
    room = 3 * load(folder, max_num_batched_tokens=144).kv_sizes.context_bytes(2048) // 2
    client = services.gateway(services.target(folder, kv_cache_memory_bytes=room))
    for seed in range(10, 30):
        client.generate(tokens(seed, 40), **SHORT).wait()
    system = tokens(3, 1200)
    client.generate([*system, 291, *tokens(7, 100)], **SHORT).wait()
    [second] = assert_same_as_plain(client, plain, [([*system, 292, 1, 2], SHORT)])
    assert second.finish.cached_tokens >= 1200 - 100
