"""Renders a sweep as one self-contained HTML page."""

from collections.abc import Callable
from dataclasses import astuple
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from draftwire_cli.bench.figures import Figures, Spread
from draftwire_cli.bench.plots import Plot, Series
from draftwire_cli.bench.results import HEADINGS, KEY, Results, cells, number

_COLOURS = {True: "var(--on)", False: "var(--off)"}


def render(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, cells=cells)
    rounds = [(run, astuple(run.figures.round_ms)) for run in results.runs if run.figures.round_ms]
    return environment.get_template("report.html.jinja").render(
        results=results,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        headings=HEADINGS,
        key=KEY,
        throughput=_throughput(results),
        latency=[
            _latency(results, "Time to first token, ms", lambda f: f.time_to_first_token_ms),
            _latency(results, "Time per output token, ms", lambda f: f.time_per_output_token_ms),
        ],
        acceptance=_acceptance(results),
        rounds=rounds,
    )


def _against_load(results: Results, title: str, series: list[Series], reference: float = 0) -> Plot:
    levels = results.plan.levels
    if len({level.concurrency for level in levels}) == 1 and levels[0].request_rate:
        x_title = "arrivals a second"
        labels = [f"{level.request_rate:g}" if level.request_rate else "inf" for level in levels]
    else:
        x_title = "most requests in flight"
        labels = [str(level.concurrency or "all") for level in levels]
    return Plot(title, x_title, labels, series, reference)


def _both_ways(results: Results) -> list[tuple[str, str, list[Figures | None]]]:
    """Returns a name, a colour and each level's figures, for speculation on and for off."""
    names = {True: "on", False: "off"} if results.plan.compare else {True: ""}
    return [
        (name, _COLOURS[way], [results.figures(level, way) for level in results.plan.levels])
        for way, name in names.items()
    ]


def _throughput(results: Results) -> list[Plot]:
    def plot(title: str, pick: Callable[[Figures], float]) -> Plot:
        series = [
            Series(
                name and f"speculation {name}",
                colour,
                [pick(each) if each and each.output_tokens else None for each in levels],
            )
            for name, colour, levels in _both_ways(results)
        ]
        return _against_load(results, title, series)

    tokens = plot("Output tokens a second", lambda figures: figures.output_tokens_per_second)
    if not results.plan.compare:
        return [tokens, plot("Requests a second", lambda figures: figures.requests_per_second)]
    gains = Series(
        "on / off", _COLOURS[True], [results.speedup(level) for level in results.plan.levels]
    )
    return [tokens, _against_load(results, "Tokens a second, on divided by off", [gains], 1)]


def _latency(results: Results, title: str, pick: Callable[[Figures], Spread | None]) -> Plot:
    series = []
    for name, colour, levels in _both_ways(results):
        spreads = [pick(each) if each else None for each in levels]
        medians = [each.median if each else None for each in spreads]
        tails = [each.p99 if each else None for each in spreads]
        series.append(Series(f"{name} median".strip(), colour, medians))
        series.append(Series(f"{name} p99".strip(), colour, tails, dashed=True))
    return _against_load(results, title, series)


def _acceptance(results: Results) -> Plot:
    runs = [run for run in results.runs if run.speculation and run.figures.acceptance_by_position]
    deepest = max((len(run.figures.acceptance_by_position) for run in runs), default=0)
    series = []
    for index, run in enumerate(runs):
        shares = [100 * share for share in run.figures.acceptance_by_position]
        hue = 215 + 175 * index // max(len(runs) - 1, 1)  # Blue to orange as the load grows.
        padded = shares + [0.0] * (deepest - len(shares))
        name = f"{run.level} ({run.figures.drafted_rounds} rounds)"
        series.append(Series(name, f"hsl({hue} 70% 52%)", padded))
    positions = [str(position) for position in range(1, deepest + 1)]
    return Plot("Rounds that accepted it, %", "position in the draft", positions, series, 100)
