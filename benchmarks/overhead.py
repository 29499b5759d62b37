"""What the gateway and the wire add to one stream, in bare gRPC round trips.

    python -m benchmarks.overhead

The three services are real processes, and their models cost nothing. A bare round trip
is a message of 64 bytes and its echo, on an open stream between two grpc.aio processes.
"""

import asyncio
import multiprocessing
import os
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import click
import grpc
from rich.console import Console
from rich.table import Column, Table

from benchmarks.support.free_workers import free_workers, pinned_gateway
from draftwire import Client

_RUNS, _ROUND_TRIPS, _TOKENS = 7, 1000, 3000


def _serve_echo(ports: Connection) -> None:
    async def echo(requests: AsyncIterator[bytes], context: Any) -> None:
        async for request in requests:
            await context.write(request)

    async def serve() -> None:
        handlers: Any = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        ports.send(port)
        await server.wait_for_termination()

    asyncio.run(serve())


async def _round_trip_seconds(port: int) -> float:
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        call: Any = channel.stream_stream("/Bare/Echo")()
        times = []
        for _ in range(_ROUND_TRIPS):
            await call.write(bytes(64))
            await call.read()
            times.append(time.perf_counter())
        return (times[-1] - times[0]) / (len(times) - 1)


def _speculative_round_seconds(client: Client) -> float:
    """The mean time to a chunk that has drafted tokens, from the chunk before it."""
    stream = client.generate("Go", max_tokens=_TOKENS)
    chunks = [(time.perf_counter(), chunk.drafted_tokens) for chunk in stream]
    gaps = [end - start for (start, _), (end, drafted) in pairwise(chunks) if drafted]
    return statistics.mean(gaps)


def _plain_token_seconds(client: Client) -> float:
    started = time.perf_counter()
    stream = client.generate("Go", max_tokens=_TOKENS).wait()
    return (time.perf_counter() - started) / len(stream.token_ids)


@click.command(help=__doc__)
def main() -> None:
    cores, (ports, theirs) = sorted(os.sched_getaffinity(0)), multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=_serve_echo, args=[theirs], daemon=True
    ).start()
    port, runs = ports.recv(), []
    with free_workers(cores) as flags, ExitStack() as stack:
        # The default policy would find that nothing pays beside a target that costs nothing.
        ways = [*flags, "--num-speculative-tokens=7"], [flags[0], "--num-speculative-tokens=0"]
        gateways = [stack.enter_context(pinned_gateway(way, cores)) for way in ways]
        speculative, plain = (stack.enter_context(Client(each.address)) for each in gateways)
        for _ in range(_RUNS):  # They take turns, so that a drift in speed reaches all alike.
            bare = asyncio.run(_round_trip_seconds(port))
            round_, token = _speculative_round_seconds(speculative), _plain_token_seconds(plain)
            runs.append((bare * 1e3, round_ * 1e3, round_ / bare / 2, token * 1e3, token / bare))
    headings = ("round trip, ms", "round, ms", "over two", "plain token, ms", "over one")
    table = Table(*(Column(each, justify="right") for each in headings), box=None)
    table.add_row(*(f"{statistics.median(each):.2f}" for each in zip(*runs, strict=True)))
    Console().print(table)


if __name__ == "__main__":
    main()
