"""What overlap gains when the target and the drafter each have a core to themselves.

    python -m benchmarks.overlap

The services are the real ones. By default their models are a tiny random one and a blurred copy,
whose passes are padded to the given times. With --pair they are real, and so are their times.
"""

import asyncio
import os
import random
import tempfile
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table

from benchmarks.delayed import delayed
from benchmarks.forked import Forked
from benchmarks.paced import pace
from benchmarks.scrape import scrape, total
from benchmarks.tiny_pair import TEMPERATURE, VOCAB_SIZE, write_tiny_pair
from draftwire import AsyncClient
from draftwire_cli import flags, services
from draftwire_cli.child import Child, wait_until_ready
from draftwire_cli.prompts import DEFAULT_PROMPTS, read_prompts
from draftwire_cli.timing import Stopwatch


@dataclass
class Tally:
    tokens: int = 0
    rounds: int = 0
    seconds: float = 0.0


def hit_rate(gateway: Child) -> float | None:
    hits, misses = (
        total(scrape(gateway.url), "draftwire_drafted_ahead_total", outcome=outcome)
        for outcome in ("hit", "miss")
    )
    return hits / (hits + misses) if hits + misses else None


async def compare(
    target: str, draft: str, link_seconds: float, waves: list[list[Any]], max_tokens: int
) -> Table:
    """Each wave is the prompts that are sent at once. The first one only warms up."""
    async with AsyncExitStack() as stack:
        draft = stack.enter_context(delayed(draft, link_seconds))
        values = {"target_addresses": target, "draft_addresses": draft, "port": 0, "grpc_port": 0}
        gateways = [Child(services.gateway, None, values | {"overlap": on}) for on in (False, True)]
        for gateway in gateways:
            stack.push_async_callback(asyncio.to_thread, gateway.stop)
        await asyncio.to_thread(wait_until_ready, gateways)
        clients = [await stack.enter_async_context(AsyncClient(each.address)) for each in gateways]

        tallies = [Tally(), Tally()]
        for index, wave in enumerate(waves):
            texts = []
            for client, tally in zip(clients, tallies, strict=True):
                answers = [_answer(client, prompt, max_tokens) for prompt in wave]
                results = await asyncio.gather(*answers)
                texts.append([token_ids for token_ids, _, _ in results])
                for token_ids, rounds, seconds in results if index else ():
                    tally.tokens += len(token_ids) - 1
                    tally.rounds += rounds - 1
                    tally.seconds += seconds / len(wave)
            if texts[0] != texts[1]:
                raise click.ClickException("overlap changed an answer")
        return _as_table(tallies, [hit_rate(each) for each in gateways])


async def _answer(
    client: AsyncClient, prompt: Any, max_tokens: int
) -> tuple[list[int], int, float]:
    """Its tokens, its rounds, and the seconds after its first token."""
    stream = client.generate(prompt, max_tokens=max_tokens, temperature=TEMPERATURE, seed=0)
    stopwatch = Stopwatch()
    async for chunk in stream:
        stopwatch.count(len(chunk.token_ids))
    return stream.token_ids, stream.finish.speculation.rounds, stopwatch.decode_seconds


def _as_table(tallies: list[Tally], hit_rates: list[float | None]) -> Table:
    headings = ("tokens/s", "tokens a round", "hit rate", "gain")
    table = Table("overlap", *(Column(each, justify="right") for each in headings), box=None)
    speeds = [each.tokens / each.seconds for each in tallies]
    for name, tally, speed, hits in zip(("off", "on"), tallies, speeds, hit_rates, strict=True):
        figures = speed, tally.tokens / tally.rounds, hits, speed / speeds[0]
        table.add_row(name, *("" if each is None else f"{each:.2f}" for each in figures))
    return table


@click.command(help=__doc__)
@click.option("--pair", nargs=2, metavar="TARGET DRAFT", help="Real checkpoints.")
@click.option("--target-ms", type=flags.Number(0, 1e4), default=20, show_default=True)
@click.option("--draft-ms", type=flags.Number(0, 1e4), default=3, show_default=True)
@click.option("--link-ms", type=flags.Number(0, 1e4), default=5, help="There and back.")
@click.option("--concurrency", type=flags.POSITIVE, default=1, show_default=True)
@click.option("--waves", type=flags.POSITIVE, default=11, help="After one to warm up.")
@click.option("--max-tokens", type=click.IntRange(8), default=256, show_default=True)
def main(
    pair: tuple[str, str] | None,
    target_ms: float,
    draft_ms: float,
    link_ms: float,
    concurrency: int,
    waves: int,
    max_tokens: int,
) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise click.ClickException("it takes two cores")
    texts = [each.messages for each in read_prompts(DEFAULT_PROMPTS)]
    prompts = [
        texts[index % len(texts)]
        if pair
        else random.Random(index).choices(range(VOCAB_SIZE), k=100)
        for index in range((1 + waves) * concurrency)
    ]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(role: str, model: str, core: int, pass_ms: float) -> str:
            arguments = (role, model, "--port=0", "--device=cpu", "--max-model-len=2048")
            steps = partial(os.sched_setaffinity, 0, [core]), partial(pace, pass_ms / 1e3)
            return stack.enter_context(Forked(arguments, folder / f"{role}.log", *steps)).address

        models = pair or write_tiny_pair(folder)
        target, draft = map(start, ("target", "draft"), models, cores, (target_ms, draft_ms))
        sent = [prompts[start:][:concurrency] for start in range(0, len(prompts), concurrency)]
        Console().print(asyncio.run(compare(target, draft, link_ms / 1e3, sent, max_tokens)))


if __name__ == "__main__":
    main()
