import pytest

from draftwire import DraftwireError
from tests.support.services import eventually, scrape


def test_the_metrics_count_what_the_responses_report(services, tiny, self_draft):
    client = services.gateway(services.target(tiny), self_draft, num_speculative_tokens=3)
    sure = {"max_tokens": 9, "temperature": 1, "top_k": 1}  # One token, then two rounds of four.
    client.generate([5] * 10, **sure).wait()
    client.generate([5] * 10, num_speculative_tokens=0, **sure).wait()
    with pytest.raises(DraftwireError):
        client.generate("").wait()
    expected = {
        ("vllm:prompt_tokens_total",): 20,
        ("vllm:generation_tokens_total",): 18,
        ("vllm:prefix_cache_queries_total",): 20,
        ("vllm:prefix_cache_hits_total",): 9,
        ("vllm:spec_decode_num_drafts_total",): 2,
        ("vllm:spec_decode_num_draft_tokens_total",): 6,
        ("vllm:spec_decode_num_accepted_tokens_total",): 6,
        ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "2"): 2,
        ("vllm:request_success_total", "length"): 2,
        ("vllm:time_to_first_token_seconds_count",): 2,
        ("vllm:inter_token_latency_seconds_count",): 2 + 8,
        ("vllm:request_generation_tokens_sum",): 18,
        ("vllm:num_requests_running",): 0,
        ("vllm:kv_cache_usage_perc",): 0,
        ("vllm:cache_config_info", "32", "1024"): 1,
        ("draftwire_fallback_rounds_total", "request_off"): 8,
        ("draftwire_refused_requests_total", "invalid"): 1,
        ("draftwire_verified_items_total", "eager"): 3 + 9,
        ("draftwire_hop_seconds_count", "propose", "wire"): 2,
        ("draftwire_hop_seconds_count", "verify", "compute"): 3 + 9,
        ("draftwire_worker_up", "draft"): 1,
    }
    eventually(lambda: not scrape(client.url)["draftwire_worker_sequences", "target"])
    metrics = scrape(client.url)
    assert {key: metrics.get(key) for key in expected} == expected
