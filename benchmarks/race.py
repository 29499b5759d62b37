"""Races draftwire gateways against OpenAI-compatible servers, one request at a time.

    python benchmarks/race.py ours=127.0.0.1:50051 peer=http://127.0.0.1:8080/v1

Every server answers a prompt before any gets the next, in an order that rotates, so that a
machine whose speed drifts treats them alike. docs/performance.md has the method.
"""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from draftwire_cli import flags
from draftwire_cli.bench.connect import connect
from draftwire_cli.bench.flags import prompt_flags
from draftwire_cli.bench.groups import summarize, summarize_groups
from draftwire_cli.bench.server import WARM_UP, Measurement, Options
from draftwire_cli.bench.terminal import figure
from draftwire_cli.prompts import BenchPrompt, read_prompts
from draftwire_cli.timing import Stopwatch


async def run_race(
    addresses: dict[str, str], prompts: list[BenchPrompt], options: Options
) -> dict[str, list[Measurement]]:
    names = list(addresses)
    results: dict[str, list[Measurement]] = {name: [] for name in names}
    async with AsyncExitStack() as stack:
        servers = {
            name: await stack.enter_async_context(connect(addresses[name])) for name in names
        }
        for server in servers.values():
            await server.measure(WARM_UP, {**options, "max_tokens": 8}, Stopwatch())
        for index, prompt in enumerate(prompts):
            click.echo(f"prompt {index + 1} of {len(prompts)}", err=True)
            first = index % len(names)
            for name in names[first:] + names[:first]:
                results[name].append(await servers[name].measure(prompt, options, Stopwatch()))
    return results


def report(results: dict[str, list[Measurement]]) -> dict[str, dict[str, Any]]:
    leader = next(iter(results.values()))
    return {
        name: {
            **asdict(summarize(measurements)),
            "same_text_as_first": sum(
                ours.text == theirs.text for ours, theirs in zip(leader, measurements, strict=True)
            ),
            "tokens_per_second_by_group": {
                group: summary.tokens_per_second
                for group, summary in summarize_groups(measurements).items()
            },
        }
        for name, measurements in results.items()
    }


def as_table(figures: dict[str, dict[str, Any]]) -> Table:
    table = Table("", *(Column(Text(name), justify="right") for name in figures), box=None)
    servers = list(figures.values())

    def add(label: str, values: list[float | None]) -> None:
        table.add_row(Text(label), *map(figure, values))

    for group in servers[0]["tokens_per_second_by_group"]:
        add(f"tokens/s, {group}", [each["tokens_per_second_by_group"][group] for each in servers])
    speeds = [each["tokens_per_second"] for each in servers]
    add("tokens/s, overall", speeds)
    add(
        "first server / this", [speeds[0] / each if speeds[0] and each else None for each in speeds]
    )
    add("first token, median s", [each["median_seconds_to_first_token"] for each in servers])
    add("tokens a round", [each["tokens_per_round"] for each in servers])
    table.add_row("same text as first", *(str(each["same_text_as_first"]) for each in servers))
    return table


@click.command()
@click.argument("servers", nargs=-1, required=True, metavar="NAME=ADDRESS...")
@prompt_flags
@click.option("--temperature", type=flags.Number(0, 2), default=0.0, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def main(
    servers: tuple[str, ...],
    prompts: Path,
    per_group: int | None,
    max_tokens: int,
    temperature: float,
    as_json: bool,
) -> None:
    """An ADDRESS is a gateway's HOST:PORT, or an OpenAI base URL that ends in /v1."""
    addresses = dict(server.partition("=")[::2] for server in servers)
    if len(addresses) < len(servers) or not all(addresses.values()):
        raise click.UsageError("give each server as NAME=ADDRESS, with a name of its own")
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_p": 1.0, "seed": 0}
    figures = report(asyncio.run(run_race(addresses, read_prompts(prompts, per_group), options)))
    if as_json:
        click.echo(json.dumps(figures, indent=2))
    else:
        Console().print(as_table(figures))


if __name__ == "__main__":
    main()
