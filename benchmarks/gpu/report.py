"""The GPU benchmark: real service processes on dummy weights, beside transformers.

    python -m benchmarks.gpu

It needs no network and no model files. docs/gpu.md explains each figure.
"""

import gc
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console
from rich.table import Column, Table

from benchmarks.gpu import baselines, matmul, steps
from benchmarks.gpu.load import Workload
from benchmarks.gpu.services import (
    EAGLE_LENGTH,
    LOADS,
    MTP_LENGTH,
    SIMULATED_LENGTH,
    TREE_NODES,
    Results,
    Services,
    Setup,
    trace_sink,
)
from benchmarks.support import shapes
from draftwire.errors import StartupError
from draftwire_cli.flags import common as flags
from draftwire_draft.names import MTP
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform.device import claim_device

SHAPES = {
    "target": shapes.LLAMA_3_1_8B,
    "draft": shapes.LLAMA_3_2_1B,
    "eagle": shapes.LLAMA_3_1_8B_EAGLE_3,
    "moe": shapes.QWEN3_30B_A3B,
    "fp8": shapes.LLAMA_3_1_8B_FP8,
    "hybrid": shapes.QWEN3_5_27B,
}
PARTS = ("steps", "eagle", "matmuls", "dense", "simulated", "moe", "fp8", "hybrid")
# A plain step may take this many times as long as one read of the weights that it uses.
_STEP_GOALS = {"moe": 1.6, "fp8": 1.5}

Measured = tuple[Results, dict[str, float]]
Row = dict[str, Any]


def measure_dense(setup: Setup, device: torch.device) -> Measured:
    results = Services(setup, {}).exact_and_not()
    click.echo("measuring transformers", err=True)
    read_ms, theirs = baselines.measure(setup.target, device, setup.workload, LOADS)
    plain, tree = (results[name][1] for name in ("plain", "tree"))
    figures = {
        "reading the weights once, ms": read_ms,
        "plain step / reading the weights (goal: 1.35)": plain.median_round_ms / read_ms,
        f"{TREE_NODES}-node verify / plain step (goal: 1.15)": tree.verify_ms / plain.verify_ms,
        "top-p adds, ms a step": results["plain, top-p"][1].median_round_ms - plain.median_round_ms,
    }
    for requests in LOADS:
        for name in ("plain", "tree"):
            exact, fast = (
                results[each][requests].median_round_ms for each in (name, f"{name}, no-exact")
            )
            figures[f"exact / --no-exact, a {name} round at {requests} (goal: 1.10)"] = exact / fast
        adaptive, fixed = (results[each][requests] for each in ("default policy", "plain"))
        figures[f"default policy / plain, in tokens/s at {requests}"] = (
            adaptive.tokens_per_second / fixed.tokens_per_second
        )
        figures[f"transformers, tokens/s at {requests}"] = theirs[requests]
    return results, figures


def measure_simulated(setup: Setup) -> Measured:
    with trace_sink() as tracing:
        results = Services(setup, tracing).simulated()
    usual, traced = (results[name][1] for name in ("simulated", "simulated, traced"))
    return results, {
        "gateway and wire, ms a round (goal: 1)": usual.gateway_and_wire_ms,
        "tracing adds, ms a round": traced.median_round_ms - usual.median_round_ms,
        f"tokens/s at a simulated {SIMULATED_LENGTH} (goal: 300)": usual.tokens_per_second,
    }


def measure_step(part: str, setup: Setup, device: torch.device) -> Measured:
    plain = Services(setup, {}, requests=1).plain()
    read_ms = baselines.read_ms(baselines.pass_bytes(setup.target), device)
    return {f"{part}, plain": {1: plain}}, {
        f"{part}: reading a token's weights once, ms": read_ms,
        f"{part}: plain step / reading them (goal: {_STEP_GOALS[part]})": plain.median_round_ms
        / read_ms,
    }


def measure_eagle(setup: Setup, head: str) -> Measured:
    results = Services(setup, {}, requests=1).plain_and_head(head, EAGLE_LENGTH)
    label = f"eagle: tokens/s at a simulated {EAGLE_LENGTH} (goal: 400)"
    figures = {label: results["head"][1].tokens_per_second}
    return {f"eagle, {name}": each for name, each in results.items()}, figures


def measure_hybrid(setup: Setup) -> Measured:
    results = Services(setup, {}, requests=1).plain_and_head(MTP, MTP_LENGTH)
    gain = results["head"][1].tokens_per_second / results["plain"][1].tokens_per_second
    label = f"hybrid: MTP at a simulated {MTP_LENGTH} / plain, in tokens/s (goal: 2.3)"
    return {f"hybrid, {name}": each for name, each in results.items()}, {label: gain}


def measure(part: str, setup: Setup, folders: dict[str, str], device: torch.device) -> Measured:
    if part not in ("dense", "simulated", "eagle"):
        setup = replace(setup, target=folders[part])
    vocab_size = read_family(open_checkpoint(setup.target)).config.vocab_size
    setup = replace(setup, workload=replace(setup.workload, vocab_size=vocab_size))
    match part:
        case "dense":
            return measure_dense(setup, device)
        case "simulated":
            return measure_simulated(setup)
        case "eagle":
            return measure_eagle(setup, folders[part])
        case "hybrid":
            return measure_hybrid(setup)
    return measure_step(part, setup, device)


class Report:
    """Prints each result at once, so that an interrupted run loses little. With `as_json`, that
    goes to stderr, and stdout gets everything at the end."""

    def __init__(self, hardware: str, as_json: bool) -> None:
        self._console = Console(width=170, stderr=as_json, markup=False, highlight=False)
        self._console.print(f"{hardware}, torch {torch.__version__}")
        self.fields: Row = {"hardware": hardware, "steps": [], "matmuls": []}
        self.fields |= {"rounds": {}, "figures": {}}

    def add_rows(self, part: str, rows: Iterable[Row]) -> None:
        for row in rows:
            self.fields[part].append(row)
            click.echo(", ".join(f"{name} {_cell(x)}" for name, x in row.items()), err=True)
        self._show(self.fields[part])

    def add_rounds(self, results: Results, figures: dict[str, float]) -> None:
        rows = []
        for name, by_load in results.items():
            own = self.fields["rounds"][name] = {n: asdict(each) for n, each in by_load.items()}
            rows += [{"": name, "requests": n, **each} for n, each in own.items()]
        self._show(rows)
        self.fields["figures"] |= figures
        for label, value in figures.items():
            self._console.print(f"{value:10.2f}  {label}")

    def _show(self, rows: Sequence[Row]) -> None:
        headings = [name.replace("_", " ") for name in rows[0]]
        figures = (Column(each, justify="right") for each in headings[1:])
        table = Table(Column(headings[0], no_wrap=True), *figures, box=None)
        for row in rows:
            table.add_row(*map(_cell, row.values()))
        self._console.print(table)


def _cell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def time_matmuls(setup: Setup, device: torch.device) -> Iterator[Row]:
    for model, folder in (("target", setup.target), ("draft", setup.draft)):
        yield from ({"model": model, **asdict(x)} for x in matmul.measure(folder, device))


@click.command()
@click.option("--device", default="cuda", show_default=True, **flags.DEVICE)
@click.option("--target", help="A folder with a config.json. Default: Llama-3.1-8B's shape.")
@click.option("--draft", help="A folder with a config.json. Default: Llama-3.2-1B's shape.")
@click.option("--eagle", help="Likewise. Default: the shape of Llama-3.1-8B's EAGLE-3 head.")
@click.option("--moe", help="Likewise. Default: Qwen3-30B-A3B's shape.")
@click.option("--fp8", help="Likewise. Default: Llama-3.1-8B's shape, in FP8.")
@click.option("--hybrid", help="Likewise, with an MTP layer. Default: Qwen3.5-27B's shape.")
@click.option(
    "--context",
    "contexts",
    type=flags.POSITIVE,
    multiple=True,
    default=(1024, 32768),
    show_default=True,
    help="Tokens before a timed step. Repeatable.",
)
@click.option("--prefill-tokens", type=flags.POSITIVE, default=4096, show_default=True)
@click.option("--prompt-tokens", type=flags.POSITIVE, default=256, show_default=True)
@click.option("--answer-tokens", type=click.IntRange(8), default=384, show_default=True)
@click.option(
    "--turns", type=flags.POSITIVE, default=3, show_default=True, help="For each contender."
)
@click.option(
    "--only", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, help="Repeatable."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def main(
    device: str,
    contexts: tuple[int, ...],
    prefill_tokens: int,
    prompt_tokens: int,
    answer_tokens: int,
    turns: int,
    parts: tuple[str, ...],
    as_json: bool,
    **given: str | None,
) -> None:
    """Measure draftwire's steps and matmuls, and its rounds at 1, 8 and 32 requests."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            name: given[name] or shapes.write_config(shape, Path(scratch, name))
            for name, shape in SHAPES.items()
        }
        workload = Workload(prompt_tokens, answer_tokens, vocab_size=0)
        setup = Setup(folders["target"], folders["draft"], device, workload, turns)
        try:
            ours = claim_device(EngineOptions(device=device))
            hardware = torch.cuda.get_device_name(ours) if ours.type == "cuda" else "CPU"
            report = Report(hardware, as_json)
            for part in parts:
                click.echo(f"measuring {part}", err=True)
                gc.collect()
                torch.cuda.empty_cache()  # The workers need the memory that the last part held.
                if part == "steps":
                    passes = steps.measure(setup.target, ours, contexts, prefill_tokens)
                    report.add_rows(part, map(asdict, passes))
                elif part == "matmuls":
                    report.add_rows(part, time_matmuls(setup, ours))
                else:
                    report.add_rounds(*measure(part, setup, folders, ours))
        except StartupError as error:
            raise click.ClickException(str(error)) from error
    if as_json:
        click.echo(json.dumps(report.fields, indent=2))
