"""`draftwire bench`: times a gateway on a prompt file, one request at a time."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import click
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from draftwire.client import Client, Options
from draftwire.errors import DraftwireError
from draftwire_cli import flags
from draftwire_cli.prompts import DEFAULT_PROMPTS, BenchPrompt, read_prompts
from draftwire_cli.timing import Stopwatch

_CONNECT_SECONDS = 10

prompt_flags = flags.together(
    flags.flag(
        "--prompts",
        "Spec-Bench's JSON Lines, or one prompt a line.",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        default=DEFAULT_PROMPTS,
        show_default="a small built-in set",
    ),
    flags.flag("--per-group", "Take only this many prompts of each group.", type=flags.POSITIVE),
    flags.flag("--max-tokens", "Most tokens in an answer.", type=flags.POSITIVE, default=128),
)


@dataclass(frozen=True)
class Measurement:
    group: str
    stopwatch: Stopwatch
    text: str
    tokens: int
    rounds: int | None  # Only draftwire reports them.


@dataclass(frozen=True)
class Summary:
    requests: int
    tokens: int
    tokens_per_second: float | None  # After each answer's first token.
    median_seconds_to_first_token: float
    tokens_per_round: float | None


def measure(
    client: Client, prompt: BenchPrompt, options: Options, *, chat: bool = True
) -> Measurement:
    stopwatch = Stopwatch()
    with client.generate(prompt.messages if chat else prompt.text, **options) as stream:
        for chunk in stream:
            stopwatch.count(len(chunk.token_ids))
    rounds = stream.finish.speculation.rounds
    return Measurement(prompt.group, stopwatch, stream.text, len(stream.token_ids), rounds)


def summarize(measurements: Sequence[Measurement]) -> Summary:
    watches = [each.stopwatch for each in measurements]
    tokens = sum(each.tokens for each in measurements)
    rounds = sum(each.rounds or 0 for each in measurements)
    seconds = sum(watch.decode_seconds for watch in watches)
    return Summary(
        requests=len(measurements),
        tokens=tokens,
        tokens_per_second=sum(w.decode_tokens for w in watches) / seconds if seconds else None,
        median_seconds_to_first_token=statistics.median(w.first_token_seconds for w in watches),
        tokens_per_round=tokens / rounds if rounds else None,
    )


def summarize_groups(measurements: Sequence[Measurement]) -> dict[str, Summary]:
    groups: dict[str, list[Measurement]] = {}
    for each in measurements:
        groups.setdefault(each.group, []).append(each)
    return {group: summarize(members) for group, members in groups.items()}


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


@click.command()
@flags.address_flag
@prompt_flags
@flags.sampling_flags
@flags.flag("--json", "Print JSON instead of a table.", is_flag=True)
def bench(address: str, prompts: Path, per_group: int | None, **values: Any) -> None:
    """Time the gateway at --address on a file of prompts, one request at a time."""
    as_json, options = values.pop("json"), cast(Options, values)
    chosen = read_prompts(prompts, per_group)
    progress = Console(stderr=True)
    measurements = []
    with Client(address) as client:
        info = client.info(timeout=_CONNECT_SECONDS)
        for prompt in track(
            chosen, "Running", console=progress, transient=True, disable=not progress.is_terminal
        ):
            try:
                measurements.append(measure(client, prompt, options, chat=info.has_chat_template))
            except DraftwireError as error:
                raise click.ClickException(f"{prompts}, line {prompt.line}: {error}") from error

    groups, overall = summarize_groups(measurements), summarize(measurements)
    if as_json:
        served = {
            "model": info.model,
            "drafter": info.drafter,
            "kernels": info.kernels,
            "simulated_acceptance": info.simulated_acceptance,
        }
        by_group = {group: asdict(summary) for group, summary in groups.items()}
        click.echo(json.dumps({**served, "overall": asdict(overall), "groups": by_group}, indent=2))
    else:
        click.echo(f"{info.model} on {info.kernels}, drafter: {info.drafter or 'none'}")
        if info.simulated_acceptance:
            click.echo(f"acceptance simulated at {info.simulated_acceptance:g} tokens a round")
        Console().print(_table([*groups.items(), ("overall", overall)]))


def _table(rows: Sequence[tuple[str, Summary]]) -> Table:
    headings = ("requests", "tokens", "tokens/s", "first token, s", "tokens a round")
    table = Table("group", *(Column(each, justify="right") for each in headings), box=None)
    for group, summary in rows:
        table.add_row(
            Text(group if group.isprintable() else ascii(group)),
            str(summary.requests),
            str(summary.tokens),
            figure(summary.tokens_per_second),
            figure(summary.median_seconds_to_first_token),
            figure(summary.tokens_per_round),
        )
    return table
