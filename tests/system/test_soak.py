"""10,000 requests on 256 streams through three real processes, a tenth of them dropped midway."""

import asyncio
import random

import psutil

from draftwire import AsyncClient
from tests.support.checkpoints import random_llama, save
from tests.support.services import eventually, scrape

STREAMS, REQUESTS, WARM_UP = 256, 10_000, 2_500
IDLE_GAUGES = [
    ("vllm:num_requests_running",),
    ("vllm:num_requests_waiting",),
    ("vllm:kv_cache_usage_perc",),
    *(("draftwire_worker_sequences", worker) for worker in ("target", "draft")),
    *(("draftwire_kv_pages", "used", worker) for worker in ("target", "draft")),
]


async def run(address, numbers):
    """Returns the tokens in the usage of the finished requests, and those read of the others."""
    used = read = 0

    async def stream_after_stream(client):
        nonlocal used, read
        for number in numbers:
            rng = random.Random(number)
            prompt = rng.choices(range(1, 5), k=rng.randint(1, 12))
            options = {"temperature": number % 2, "seed": number, "ignore_eos": True}
            if number % 10:
                answer = await client.generate(
                    prompt, max_tokens=rng.randint(1, 8), **options
                ).wait()
                assert len(answer.token_ids) == answer.finish.usage.completion_tokens
                used += len(answer.token_ids)
            else:
                async for _ in (answer := client.generate(prompt, **options)):
                    if len(answer.token_ids) >= 3:
                        answer.cancel()
                read += len(answer.token_ids)

    async with AsyncClient(address) as client:
        await asyncio.gather(*(stream_after_stream(client) for _ in range(STREAMS)))
    return used, read


def test_soak(start, loop, tmp_path):
    model = save(random_llama(num_hidden_layers=1), tmp_path / "model")
    server = start(
        *("serve", model, "--draft", model, "--port=0", "--grpc-port=0", "--draft-timeout=30"),
        *("--max-num-seqs=256", "--max-num-batched-tokens=1024", "--num-speculative-tokens=2"),
        "--kv-cache-memory-bytes=4000000",
        env={"OMP_NUM_THREADS": "1"},
    )

    def phase(numbers):
        counts = asyncio.run_coroutine_threadsafe(run(server.address, iter(numbers)), loop).result()
        eventually(lambda: not any(map(scrape(server.url).get, IDLE_GAUGES)))
        children = psutil.Process(server.pid).children()
        return *counts, [child.memory_info().rss for child in children]

    used, read, memory = zip(phase(range(WARM_UP)), phase(range(WARM_UP, REQUESTS)), strict=True)
    # Keeping even a kilobyte for each request would break this.
    assert all(late - early < 7_500_000 for early, late in zip(*memory, strict=True)), memory

    metrics = scrape(server.url)
    assert all(metrics[gauge] == 0 for gauge in IDLE_GAUGES)
    ended = {r: metrics["vllm:request_success_total", r] for r in ("length", "abort", "error")}
    assert ended == {"length": 9000, "abort": 1000, "error": 0}
    abandoned = metrics[("draftwire_abandoned_tokens_total",)]
    assert metrics[("vllm:generation_tokens_total",)] == sum(used) + abandoned
    assert sum(read) <= abandoned
    assert metrics[("vllm:spec_decode_num_accepted_tokens_total",)] > 0
    assert "Traceback" not in server.log
