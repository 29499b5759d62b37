"""Tables and the progress bar."""

from collections.abc import Sequence

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from draftwire_cli.bench.groups import Summary
from draftwire_cli.bench.results import HEADINGS, KEY, Results, cells
from draftwire_cli.bench.server import Served, printable


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,  # Drawing takes time from reading the streams.
        disable=not console.is_terminal,
    )


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def print_groups(served: Served, rows: Sequence[tuple[str, Summary]]) -> None:
    click.echo(str(served))
    if served.simulated_acceptance:
        click.echo(f"acceptance simulated at {served.simulated_acceptance:g} tokens a round")
    headings = ("requests", "tokens", "tokens/s", "first token, s", "tokens a round")
    table = Table("group", *(Column(each, justify="right") for each in headings), box=None)
    for group, summary in rows:
        table.add_row(
            Text(printable(group)),
            str(summary.requests),
            str(summary.tokens),
            figure(summary.tokens_per_second),
            figure(summary.median_seconds_to_first_token),
            figure(summary.tokens_per_round),
        )
    Console().print(table)


def print_sweep(results: Results) -> None:
    click.echo(str(results.served))
    columns = (Column(each.replace(" ", "\n"), justify="right") for each in HEADINGS)
    first = "load,\nspeculation" if results.plan.compare else "load"
    table = Table(first, *columns, box=None, padding=(0, 0, 0, 1), pad_edge=False)
    for run in results.runs:
        table.add_row(results.name(run), *cells(run.figures))
    # A narrow terminal may wrap the lines, but rich must not cut digits off.
    Console(width=1000).print(table)
    click.echo(KEY)

    if drafted := [run for run in results.runs if run.figures.acceptance_by_position]:
        click.echo("\nAcceptance by position, %")
        width = max(len(results.name(run)) for run in drafted)
        for run in drafted:
            shares = " ".join(f"{each * 100:3.0f}" for each in run.figures.acceptance_by_position)
            rounds = f"of {run.figures.drafted_rounds:>5} drafted rounds:"
            click.echo(f"{results.name(run):{width}} {rounds} {shares}")
    if failed := [run for run in results.runs if run.figures.errors]:
        click.echo("\nErrors")
        for run in failed:
            for kind, errors in run.figures.errors.items():
                click.echo(f"{results.name(run)}: {errors.count} {kind}: {errors.first_message}")
