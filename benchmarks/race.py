"""Races draftwire gateways against OpenAI-compatible servers, one request at a time.

    python benchmarks/race.py ours=127.0.0.1:50051 peer=http://127.0.0.1:8080/v1

Every server answers a prompt before any gets the next, in an order that rotates, so that a
machine whose speed drifts treats them alike. docs/performance.md has the method.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
import httpx
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from draftwire import Client, DraftwireError
from draftwire.client import Options
from draftwire_cli import bench, flags
from draftwire_cli.bench import Measurement
from draftwire_cli.prompts import BenchPrompt, read_prompts
from draftwire_cli.timing import Stopwatch

Runner = Callable[[BenchPrompt, Options], Measurement]

_WARM_UP = BenchPrompt("warm-up", "Count to ten.", 0)


def measure_openai(
    http: httpx.Client, model: str, prompt: BenchPrompt, options: Options
) -> Measurement:
    body = {
        "model": model,
        "messages": prompt.messages,
        "stream": True,
        "stream_options": {"include_usage": True},
        **options,
    }
    stopwatch, pieces, tokens = Stopwatch(), [], None
    for event in _events(http, body):
        if usage := event.get("usage"):
            tokens = usage["completion_tokens"]
        for choice in event.get("choices") or ():
            piece = choice["delta"].get("content") or ""
            # A chunk that only names the role holds no token, and must not start the clock.
            if piece or choice.get("finish_reason"):
                stopwatch.count(1)
                pieces.append(piece)
    if tokens is None:
        raise click.ClickException(f"{http.base_url} reported no usage")
    # A chunk may hold several tokens. Crediting all but one to decoding favours the peer.
    stopwatch.decode_tokens = tokens - 1
    return Measurement(prompt.group, stopwatch, "".join(pieces), tokens, rounds=None)


def _events(http: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with http.stream("POST", "chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            data = line.removeprefix("data:").strip()
            if line.startswith("data:") and data != "[DONE]":
                yield json.loads(data)


def connect(address: str, stack: ExitStack) -> Runner:
    if not address.startswith(("http://", "https://")):
        return partial(bench.measure, stack.enter_context(Client(address)))
    http = stack.enter_context(httpx.Client(base_url=address, timeout=None, trust_env=False))
    model = http.get("models").raise_for_status().json()["data"][0]["id"]
    return partial(measure_openai, http, model)


def run_race(
    runners: dict[str, Runner], prompts: list[BenchPrompt], options: Options
) -> dict[str, list[Measurement]]:
    for runner in runners.values():
        runner(_WARM_UP, {**options, "max_tokens": 8})
    names = list(runners)
    results: dict[str, list[Measurement]] = {name: [] for name in names}
    for index, prompt in enumerate(prompts):
        click.echo(f"prompt {index + 1} of {len(prompts)}", err=True)
        first = index % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(runners[name](prompt, options))
    return results


def report(results: dict[str, list[Measurement]]) -> dict[str, dict[str, Any]]:
    leader = next(iter(results.values()))
    return {
        name: {
            **asdict(bench.summarize(measurements)),
            "same_text_as_first": sum(
                ours.text == theirs.text for ours, theirs in zip(leader, measurements, strict=True)
            ),
            "tokens_per_second_by_group": {
                group: summary.tokens_per_second
                for group, summary in bench.summarize_groups(measurements).items()
            },
        }
        for name, measurements in results.items()
    }


def as_table(figures: dict[str, dict[str, Any]]) -> Table:
    table = Table("", *(Column(Text(name), justify="right") for name in figures), box=None)
    servers = list(figures.values())

    def add(label: str, values: list[float | None]) -> None:
        table.add_row(Text(label), *map(bench.figure, values))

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
@bench.prompt_flags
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
    options = Options(max_tokens=max_tokens, temperature=temperature, top_p=1.0, seed=0)
    with ExitStack() as stack:
        try:
            runners = {name: connect(address, stack) for name, address in addresses.items()}
            figures = report(run_race(runners, read_prompts(prompts, per_group), options))
        except (DraftwireError, httpx.HTTPError) as error:
            raise click.ClickException(str(error)) from error
    if as_json:
        click.echo(json.dumps(figures, indent=2))
    else:
        Console().print(as_table(figures))


if __name__ == "__main__":
    main()
