"""How many tokens a second one gateway relays when the model costs nothing.

    python -m benchmarks.relay [--parsing]

The gateway is pinned to one core. The target, the drafter and the clients share the others.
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
from rich.console import Console
from rich.table import Column, Table

from benchmarks.support.free_workers import RunningGateway, free_workers, pinned_gateway
from draftwire.v1 import gateway_pb2

_RUNS = 5
_ASKED = [{"role": "user", "content": "Go"}]
# With --parsing, these chats give the output processor work for each token of the answer.
_CHATS = {
    "nothing": gateway_pb2.Chat(messages=_ASKED),
    "tool calls": gateway_pb2.Chat(messages=_ASKED, tools=[{"name": "search"}]),
    "a thought": gateway_pb2.Chat(
        messages=[*_ASKED, {"role": "assistant", "content": "<think>"}],
        continue_final_message=True,
        separate_reasoning=True,
    ),
}


@dataclass(frozen=True)
class Case:
    api: str
    streams: int
    draft_tokens: int
    answer_tokens: int
    parses: str = ""


async def _over_grpc(gateway: RunningGateway, case: Case, requests: int) -> None:
    """Replies stay unparsed, so that the client is not what is measured."""
    request = gateway_pb2.GenerateRequest(
        text="Go", max_tokens=case.answer_tokens, num_speculative_tokens=case.draft_tokens
    )
    if case.parses:
        request.chat.CopyFrom(_CHATS[case.parses])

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


async def _over_http(gateway: RunningGateway, case: Case, requests: int) -> None:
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


async def _measure(gateway: RunningGateway, case: Case, tokens: int) -> tuple[float, float]:
    """Tokens a second, and the gateway's microseconds of CPU for each."""
    requests = max(1, round(tokens / case.streams / case.answer_tokens))
    process = psutil.Process(gateway.pid)
    started, used = time.perf_counter(), sum(process.cpu_times()[:2])
    await (_over_grpc if case.api == "gRPC" else _over_http)(gateway, case, requests)
    seconds, used = time.perf_counter() - started, sum(process.cpu_times()[:2]) - used
    relayed = requests * case.streams * case.answer_tokens
    return relayed / seconds, used / relayed * 1e6


def _table(gateway: RunningGateway, cases: list[Case], tokens: int) -> Table:
    # The cases take turns, so that a drift in the machine's speed reaches all alike.
    runs = [[asyncio.run(_measure(gateway, case, tokens)) for case in cases] for _ in range(_RUNS)]
    headings = ["tokens a round", "tokens an answer", "tokens/s", "CPU µs a token"]
    table = Table("API", *(Column(each, justify="right") for each in headings), box=None)
    for case, results in zip(cases, zip(*runs, strict=True), strict=True):
        rate, cost = map(statistics.median, zip(*results, strict=True))
        row = [str(case.draft_tokens + 1), str(case.answer_tokens), f"{rate:.0f}", f"{cost:.1f}"]
        table.add_row(f"{case.api}, {case.parses}" if case.parses else case.api, *row)
    return table


@click.command(help=__doc__)
@click.option(
    "--parsing", is_flag=True, help="Compare chats that parse tools, reasoning or nothing."
)
@click.option("--tokens", default=32768, help="Tokens to relay in each case, at least.")
@click.option("--streams", default=64, help="Requests at once.")
@click.option("--length", "lengths", default=[128, 1024], multiple=True, help="Of an answer.")
def main(parsing: bool, tokens: int, streams: int, lengths: list[int]) -> None:
    kinds = [("gRPC", each) for each in _CHATS] if parsing else [("gRPC", ""), ("HTTP", "")]
    cases = [
        Case(api, streams, draft_tokens, length, parses)
        for draft_tokens in (0, 3)
        for length in lengths
        for api, parses in kinds
    ]
    own_core, *other_cores = sorted(os.sched_getaffinity(0))
    with free_workers(other_cores or [own_core]) as flags:
        flags += ["--num-speculative-tokens=3"] + ["--tool-call-parser=hermes"] * parsing
        with pinned_gateway(flags, [own_core]) as gateway:
            os.sched_setaffinity(0, other_cores or [own_core])
            Console().print(_table(gateway, cases, tokens))


if __name__ == "__main__":
    main()
