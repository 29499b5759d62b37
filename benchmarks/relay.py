"""How many tokens a second one gateway relays when the model costs nothing.

    python -m benchmarks.relay

The gateway is a real process, pinned to one core. The stand-in workers and the clients share the
other cores, and talk to it over loopback.
"""

import asyncio
import json
import os
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import click
import grpc
import psutil
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Column, Table
from tokenizers import Tokenizer

from benchmarks.free_workers import free_workers
from draftwire.v1 import gateway_pb2
from draftwire_cli import services
from draftwire_cli.child import Child, wait_until_ready

_RUNS = 3
_TEXT = "The quick brown fox jumps over the lazy dog, and then walks home through the café's yard. "


@dataclass(frozen=True)
class Case:
    front: str
    streams: int
    draft_tokens: int
    answer_tokens: int


async def _over_grpc(gateway: Child, case: Case, requests: int) -> None:
    """Replies stay unparsed, so that the client is not what is measured."""
    request = gateway_pb2.GenerateRequest(
        text="Go", max_tokens=case.answer_tokens, num_speculative_tokens=case.draft_tokens
    )

    async def one_stream(channel: grpc.aio.Channel) -> None:
        generate = channel.unary_stream("/draftwire.v1.GatewayService/Generate")  # type: ignore[var-annotated]
        for _ in range(requests):
            replies: AsyncIterator[bytes] = aiter(generate(request.SerializeToString()))
            last = [reply async for reply in replies][-1]
            usage = gateway_pb2.GenerateResponse.FromString(last).finish.usage
            assert usage.completion_tokens == case.answer_tokens

    async with grpc.aio.insecure_channel(
        gateway.address, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        await asyncio.gather(*(one_stream(channel) for _ in range(case.streams)))


async def _over_http(gateway: Child, case: Case, requests: int) -> None:
    fields = {"prompt": "Go", "stream": True, "stream_options": {"include_usage": True}}
    fields |= {"max_tokens": case.answer_tokens, "num_speculative_tokens": case.draft_tokens}
    body, url = json.dumps(fields), urlsplit(gateway.url)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: {url.netloc}\r\nconnection: close\r\n"

    async def one_stream() -> None:
        for _ in range(requests):
            reader, writer = await asyncio.open_connection(url.hostname, url.port)
            writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            assert f'"completion_tokens":{case.answer_tokens}'.encode() in await reader.read()
            writer.close()

    await asyncio.gather(*(one_stream() for _ in range(case.streams)))


async def _measure(gateway: Child, case: Case, tokens: int) -> tuple[float, float]:
    """Tokens a second, and the gateway's microseconds of CPU for each."""
    requests = max(1, round(tokens / case.streams / case.answer_tokens))
    process = psutil.Process(gateway.process.pid)
    started, used = time.perf_counter(), sum(process.cpu_times()[:2])
    await (_over_grpc if case.front == "gRPC" else _over_http)(gateway, case, requests)
    seconds, used = time.perf_counter() - started, sum(process.cpu_times()[:2]) - used
    relayed = requests * case.streams * case.answer_tokens
    return relayed / seconds, used / relayed * 1e6


async def _run(tokenizer: Tokenizer, cases: list[Case], tokens: int) -> Table:
    headings = ("streams", "tokens a round", "tokens an answer", "tokens/s", "CPU µs a token")
    table = Table("front", *(Column(each, justify="right") for each in headings), box=None)
    own_core, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, other_cores or [own_core])
    async with free_workers(tokenizer, tokenizer.encode(_TEXT).ids) as address:
        flags = {"target_addresses": address, "draft_addresses": address, "grpc_port": 0, "port": 0}
        os.sched_setaffinity(0, [own_core])  # For the child to inherit.
        gateway = Child(services.gateway, None, flags | {"num_speculative_tokens": 3})
        os.sched_setaffinity(0, other_cores or [own_core])
        try:
            await asyncio.to_thread(wait_until_ready, [gateway])
            # In turns, so that a drift in the machine's speed reaches every case.
            runs = [[await _measure(gateway, case, tokens) for case in cases] for _ in range(_RUNS)]
        finally:
            await asyncio.to_thread(gateway.stop)
    for case, results in zip(cases, zip(*runs, strict=True), strict=True):
        rate, cost = map(statistics.median, zip(*results, strict=True))
        counts = case.streams, case.draft_tokens + 1, case.answer_tokens
        table.add_row(case.front, *map(str, counts), f"{rate:.0f}", f"{cost:.1f}")
    return table


@click.command(help=__doc__)
@click.option("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub id.")
@click.option("--tokens", default=32768, help="Tokens to relay in each case, at least.")
@click.option("--streams", default=64, help="Requests at once.")
@click.option("--length", "lengths", default=[128, 2048], multiple=True, help="Of an answer.")
def main(tokenizer: str, tokens: int, streams: int, lengths: list[int]) -> None:
    cases = [
        Case(front, streams, draft_tokens, length)
        for front in ("gRPC", "HTTP")
        for draft_tokens in (0, 3)
        for length in lengths
    ]
    loaded = Tokenizer.from_file(hf_hub_download(tokenizer, "tokenizer.json"))
    Console().print(asyncio.run(_run(loaded, cases, tokens)))


if __name__ == "__main__":
    main()
