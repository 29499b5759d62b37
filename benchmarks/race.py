"""Races draftwire gateways against OpenAI-compatible servers.

    python benchmarks/race.py ours=127.0.0.1:50051 peer=http://127.0.0.1:8080/v1

Every server answers a wave of prompts before any gets the next, in an order that rotates, so that
a machine whose speed drifts treats them alike. Nothing warms a server up.
docs/performance.md has the method.
"""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from draftwire_cli.bench.flags import prompt_flags
from draftwire_cli.bench.groups import summarize, summarize_groups
from draftwire_cli.bench.run import connect
from draftwire_cli.bench.scopes import Scopes
from draftwire_cli.bench.server import Access, Measurement, Options, Server
from draftwire_cli.bench.terminal import figure
from draftwire_cli.flags import common as flags
from draftwire_cli.flags.types import Number
from draftwire_cli.prompts import BenchPrompt, read_prompts
from draftwire_cli.timing import Stopwatch

_SPEEDS = {
    "tokens_per_second": "tokens/s of one answer, after its first",
    "total_tokens_per_second": "tokens/s in total, prompts' time included",
    "prompt_tokens_per_second": "prompt tokens/s",
}


@dataclass
class Entrant:
    measurements: list[Measurement] = field(default_factory=list)
    scopes: Scopes = field(default_factory=Scopes)
    seconds: float = 0.0  # It sums the time from each wave's start to its last token.
    # It sums the time from each wave's start to the last of its first tokens.
    prompt_seconds: float = 0.0

    async def answer(self, server: Server, wave: list[BenchPrompt], options: Options) -> None:
        started = time.perf_counter()
        requests = [(each, {**options, **self.scopes.options_for(each)}) for each in wave]
        answers = await asyncio.gather(*(server.measure(*each, Stopwatch()) for each in requests))
        self.seconds += time.perf_counter() - started
        self.prompt_seconds += max(each.stopwatch.first_token_seconds for each in answers)
        self.measurements += answers


async def run_race(
    addresses: dict[str, str], waves: list[list[BenchPrompt]], options: Options
) -> dict[str, Entrant]:
    names = list(addresses)
    entrants = {name: Entrant() for name in names}
    async with AsyncExitStack() as stack:
        servers = {
            name: await stack.enter_async_context(connect(Access(addresses[name])))
            for name in names
        }
        for index, wave in enumerate(waves):
            click.echo(f"wave {index + 1} of {len(waves)}", err=True)
            first = index % len(names)
            for name in names[first:] + names[:first]:
                await entrants[name].answer(servers[name], wave, options)
    return entrants


def in_waves(prompts: list[BenchPrompt], size: int) -> list[list[BenchPrompt]]:
    """Each wave takes from all through the file, and so from several groups."""
    count = -(-len(prompts) // size)
    return [prompts[first::count] for first in range(count)]


def report(entrants: dict[str, Entrant]) -> dict[str, dict[str, Any]]:
    leader = next(iter(entrants.values()))
    return {name: _figures(entrant, leader) for name, entrant in entrants.items()}


def _figures(entrant: Entrant, leader: Entrant) -> dict[str, Any]:
    answers = entrant.measurements
    summary = summarize(answers)
    uncached = sum(each.prompt_tokens - (each.cached_tokens or 0) for each in answers)
    return {
        **asdict(summary),
        "total_tokens_per_second": summary.tokens / entrant.seconds,
        "prompt_tokens_per_second": uncached / entrant.prompt_seconds,
        "same_text_as_first": sum(
            ours.text == theirs.text
            for ours, theirs in zip(leader.measurements, answers, strict=True)
        ),
        "tokens_per_second_by_group": {
            group: each.tokens_per_second for group, each in summarize_groups(answers).items()
        },
    }


def as_table(figures: dict[str, dict[str, Any]]) -> Table:
    table = Table("", *(Column(Text(name), justify="right") for name in figures), box=None)
    servers = list(figures.values())

    def add(label: str, values: list[float | None]) -> None:
        table.add_row(Text(label), *map(figure, values))

    for group in servers[0]["tokens_per_second_by_group"]:
        add(f"tokens/s, {group}", [each["tokens_per_second_by_group"][group] for each in servers])
    for key, label in _SPEEDS.items():
        speeds = [each[key] for each in servers]
        add(label, speeds)
        add("  first server / this", [speeds[0] / x if speeds[0] and x else None for x in speeds])
    add("first token, median s", [each["median_seconds_to_first_token"] for each in servers])
    add("tokens a round", [each["tokens_per_round"] for each in servers])
    table.add_row("same text as first", *(str(each["same_text_as_first"]) for each in servers))
    return table


@click.command()
@click.argument("servers", nargs=-1, required=True, metavar="NAME=ADDRESS...")
@prompt_flags
@click.option("--temperature", type=Number(0, 2), default=0.0, show_default=True)
@click.option("--concurrency", type=flags.POSITIVE, default=1, help="Prompts in each wave.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def main(
    servers: tuple[str, ...],
    prompts: Path,
    per_group: int | None,
    max_tokens: int,
    temperature: float,
    concurrency: int,
    as_json: bool,
) -> None:
    """An ADDRESS is a gateway's HOST:PORT, or an OpenAI base URL that ends in /v1."""
    addresses = dict(server.partition("=")[::2] for server in servers)
    if len(addresses) < len(servers) or not all(addresses.values()):
        raise click.UsageError("give each server as NAME=ADDRESS, with a name of its own")
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_p": 1.0, "seed": 0}
    waves = in_waves(read_prompts(prompts, per_group), concurrency)
    figures = report(asyncio.run(run_race(addresses, waves, options)))
    if as_json:
        click.echo(json.dumps(figures, indent=2))
    else:
        Console().print(as_table(figures))


if __name__ == "__main__":
    main()
