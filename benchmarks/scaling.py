"""What more targets give, and what each token costs the gateway, the drafter and the links.

    python -m benchmarks.scaling

The services are the real ones, behind one gateway. Their models are a tiny random one and a blurred
copy, whose passes are padded to the given times. Every row has the same streams, enough to fill the
most targets. It needs Linux's `ss`.
"""

import asyncio
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import numpy as np
import psutil
from rich.console import Console
from rich.table import Column, Table

from benchmarks.support.forked import Forked
from benchmarks.support.paced import pace
from benchmarks.support.scrape import scrape, total
from benchmarks.support.tiny_pair import TEMPERATURE, VOCAB_SIZE, add_tokenizer, write_tiny_pair
from draftwire import AsyncClient
from draftwire_cli.flags import common as flags
from draftwire_cli.flags.types import Number

_PROMPT_TOKENS = 64
_WARM_UP_SECONDS = 3
_HEADINGS = (
    *("targets", "drafters", "tokens/s", "gain", "verify, ms", "draft, ms"),
    *("gateway CPU, ms a token", "target links, bytes a token", "draft links, bytes a token"),
)


def link_bytes(workers: Sequence[Forked]) -> int:
    """Counts both directions, without TCP's own headers."""
    ports = " or ".join(f"sport = :{each.address.rpartition(':')[2]}" for each in workers)
    sockets = subprocess.check_output(["ss", "--tcp", "--info", "--numeric", ports], text=True)
    return sum(map(int, re.findall(r"bytes_(?:acked|received):(\d+)", sockets)))


async def measure(
    gateway: Forked,
    targets: Sequence[Forked],
    drafts: Sequence[Forked],
    streams: int,
    seconds: float,
) -> list[float]:
    """Returns the tokens a second, and then what one token costs."""
    tokens = 0

    async def stream_after_stream(client: AsyncClient, rng: random.Random) -> None:
        nonlocal tokens
        while True:
            prompt = rng.choices(range(VOCAB_SIZE), k=_PROMPT_TOKENS)
            async for chunk in client.generate(
                prompt, max_tokens=rng.randint(64, 192), temperature=TEMPERATURE, ignore_eos=True
            ):
                tokens += len(chunk.token_ids)

    def counters() -> np.ndarray:
        cpu_ms = 1e3 * sum(psutil.Process(gateway.pid).cpu_times()[:2])
        return np.array([time.monotonic(), tokens, cpu_ms, link_bytes(targets), link_bytes(drafts)])

    async with AsyncClient(gateway.address) as client, asyncio.TaskGroup() as tasks:
        running = [
            tasks.create_task(stream_after_stream(client, random.Random())) for _ in range(streams)
        ]
        await asyncio.sleep(_WARM_UP_SECONDS)
        before = counters()
        await asyncio.sleep(seconds)
        elapsed, emitted, *costs = counters() - before
        for task in running:
            task.cancel()
    return [emitted / elapsed, *(cost / emitted for cost in costs)]


def hop_ms(gateway: Forked, hop: str) -> float:
    """The mean round trip, with its wait at the worker."""
    samples = scrape(gateway.url)
    count = total(samples, "draftwire_hop_seconds_count", hop=hop, part="compute")
    return 1e3 * total(samples, "draftwire_hop_seconds_sum", hop=hop) / (count or 1)


@click.command(help=__doc__)
@click.option("--targets", "most_targets", type=click.IntRange(2), default=4, show_default=True)
@click.option("--target-ms", type=Number(0, 1e4), default=50, show_default=True)
@click.option("--draft-ms", type=Number(0, 1e4), default=3, show_default=True)
@click.option("--max-num-seqs", type=flags.POSITIVE, default=8, show_default=True)
@click.option("--nodes", type=flags.POSITIVE, default=3, help="In the rows with drafters.")
@click.option("--seconds", type=Number(1, 3600), default=20, help="For each row.")
def main(
    most_targets: int,
    target_ms: float,
    draft_ms: float,
    max_num_seqs: int,
    nodes: int,
    seconds: float,
) -> None:
    table = Table(*(Column(each, justify="right") for each in _HEADINGS), box=None)
    # All runs share one event loop, since gRPC tells it of cancelled calls late.
    with ExitStack() as stack, asyncio.Runner() as runner:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def worker(role: str, model: str, pass_ms: float) -> Forked:
            arguments = (role, model, "--port=0", "--device=cpu", "--max-model-len=1024")
            log = folder / f"{time.monotonic_ns()}.log"
            return stack.enter_context(Forked(arguments, log, partial(pace, pass_ms / 1e3)))

        model, copy = write_tiny_pair(folder)
        add_tokenizer(model)
        targets = [worker("target", model, target_ms) for _ in range(most_targets)]
        drafts = [worker("draft", copy, draft_ms) for _ in range(most_targets)]
        most, streams = most_targets, (most_targets + 1) * max_num_seqs
        for count, drafters in ((1, 0), (most, 0), (1, 1), (most, most), (most, 1)):
            arguments = [
                *("gateway", "--port=0", "--grpc-port=0"),
                *(f"--target-address={each.address}" for each in targets[:count]),
                *(f"--draft-address={each.address}" for each in drafts[:drafters]),
                *(
                    f"--max-num-seqs={max_num_seqs}",
                    f"--num-speculative-tokens={nodes * bool(drafters)}",
                ),
            ]
            with Forked(arguments, folder / f"gateway-{count}-{drafters}.log") as gateway:
                speed, cpu_ms, *links = runner.run(
                    measure(gateway, targets, drafts, streams, seconds)
                )
                hops = [hop_ms(gateway, hop) for hop in ("verify", "propose")]
            if count == 1:
                baseline = speed
            table.add_row(
                *(f"{each:.0f}" for each in (count, drafters, speed)),
                f"{speed / baseline:.2f}",
                *(f"{each:.1f}" for each in hops),
                f"{cpu_ms:.2f}",
                *(f"{each:.0f}" for each in links),
            )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
