"""The GPU benchmark: real service processes on dummy weights, beside transformers.

    python -m benchmarks.gpu

It needs no network and no model files. docs/gpu.md explains each figure.
"""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console
from rich.table import Column, Table

from benchmarks import baselines, gpu_matmul, shapes
from benchmarks.gpu_services import (
    LOADS,
    MTP_LENGTH,
    SIMULATED_LENGTH,
    TREE_NODES,
    Results,
    Services,
    Setup,
    trace_sink,
)
from benchmarks.load import Workload
from draftwire.errors import StartupError
from draftwire_cli import flags
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import claim_device
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions

SHAPES = {
    "target": shapes.LLAMA_3_1_8B,
    "draft": shapes.LLAMA_3_2_1B,
    "moe": shapes.QWEN3_30B_A3B,
    "fp8": shapes.LLAMA_3_1_8B_FP8,
    "hybrid": shapes.QWEN3_5_27B,
}
PARTS = ("matmuls", "dense", "moe", "fp8", "hybrid")
# For a plain step, over one read of the weights that it uses.
_STEP_GOALS = {"moe": 1.6, "fp8": 1.5}

Measured = tuple[Results, dict[str, float]]


def headlines(results: Results, read_ms: float, theirs: dict[int, float]) -> dict[str, float]:
    plain, tree, simulated = (results[name][1] for name in ("plain", "tree", "simulated"))
    figures = {
        "reading the weights once, ms": read_ms,
        "plain step / reading the weights (goal: 1.35)": plain.median_round_ms / read_ms,
        f"{TREE_NODES}-node verify / plain step (goal: 1.15)": tree.median_round_ms
        / plain.median_round_ms,
        "gateway and wire, ms a round (goal: 1)": simulated.gateway_and_wire_ms,
        "tracing adds, ms a round": results["simulated, traced"][1].median_round_ms
        - simulated.median_round_ms,
        "top-p adds, ms a step": results["plain, top-p"][1].median_round_ms - plain.median_round_ms,
        f"tokens/s at a simulated {SIMULATED_LENGTH} (goal: 300)": simulated.tokens_per_second,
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
    return figures


def show(rows: Sequence[dict[str, Any]]) -> None:
    headings = [name.replace("_", " ") for name in rows[0]]
    figures = (Column(each, justify="right") for each in headings[1:])
    table = Table(Column(headings[0], no_wrap=True), *figures, box=None)
    for row in rows:
        table.add_row(*(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row.values()))
    Console(width=170).print(table)


def time_matmuls(setup: Setup, device: torch.device) -> list[dict[str, Any]]:
    return [
        {"model": model, **asdict(each)}
        for model, folder in (("target", setup.target), ("draft", setup.draft))
        for each in gpu_matmul.measure(folder, device)
    ]


def measure_dense(setup: Setup, device: torch.device, tracing: dict[str, str]) -> Measured:
    results = Services(setup, tracing).run()
    click.echo("measuring transformers", err=True)
    theirs = baselines.measure(setup.target, device, setup.workload, LOADS)
    return results, headlines(results, *theirs)


def measure_step(part: str, setup: Setup, device: torch.device) -> Measured:
    plain = Services(setup, {}, requests=1).plain()
    read_ms = baselines.read_ms(baselines.pass_bytes(setup.target), device)
    return {f"{part}, plain": {1: plain}}, {
        f"{part}: reading a token's weights once, ms": read_ms,
        f"{part}: plain step / reading them (goal: {_STEP_GOALS[part]})": plain.median_round_ms
        / read_ms,
    }


def measure_hybrid(setup: Setup) -> Measured:
    results = Services(setup, {}, requests=1).plain_and_mtp()
    gain = results["mtp"][1].tokens_per_second / results["plain"][1].tokens_per_second
    label = f"hybrid: MTP at a simulated {MTP_LENGTH} / plain, in tokens/s (goal: 2.3)"
    return {f"hybrid, {name}": each for name, each in results.items()}, {label: gain}


def measure(part: str, setup: Setup, device: torch.device) -> Measured:
    torch.cuda.empty_cache()  # The workers need the memory.
    vocab_size = read_family(Checkpoint(setup.target)).config.vocab_size
    setup = replace(setup, workload=replace(setup.workload, vocab_size=vocab_size))
    if part == "dense":
        with trace_sink() as tracing:
            return measure_dense(setup, device, tracing)
    return measure_hybrid(setup) if part == "hybrid" else measure_step(part, setup, device)


@click.command()
@click.option("--device", default="cuda", show_default=True, **flags.DEVICE)
@click.option("--target", help="A folder with a config.json. Default: Llama-3.1-8B's shape.")
@click.option("--draft", help="A folder with a config.json. Default: Llama-3.2-1B's shape.")
@click.option("--moe", help="Likewise. Default: Qwen3-30B-A3B's shape.")
@click.option("--fp8", help="Likewise. Default: Llama-3.1-8B's shape, in FP8.")
@click.option("--hybrid", help="Likewise, with an MTP layer. Default: Qwen3.5-27B's shape.")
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
    prompt_tokens: int,
    answer_tokens: int,
    turns: int,
    parts: tuple[str, ...],
    as_json: bool,
    **given: str | None,
) -> None:
    """Measure draftwire's matmuls, and its rounds at 1, 8 and 32 requests."""
    results: Results = {}
    figures: dict[str, float] = {}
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
            if not as_json:
                click.echo(f"{hardware}, torch {torch.__version__}")
            matmuls = time_matmuls(setup, ours) if "matmuls" in parts else []
            if matmuls and not as_json:
                show(matmuls)
            for part in (each for each in parts if each != "matmuls"):
                click.echo(f"measuring {part}", err=True)
                own = replace(setup, target=folders.get(part, setup.target))
                more_results, more_figures = measure(part, own, ours)
                results |= more_results
                figures |= more_figures
        except StartupError as error:
            raise click.ClickException(str(error)) from error

    rounds = {
        name: {requests: asdict(each) for requests, each in by_load.items()}
        for name, by_load in results.items()
    }
    if as_json:
        report = {"hardware": hardware, "matmuls": matmuls, "rounds": rounds, "figures": figures}
        click.echo(json.dumps(report, indent=2))
    elif results:
        show(
            [
                {"": name, "requests": requests, **each}
                for name, by_load in rounds.items()
                for requests, each in by_load.items()
            ]
        )
        for label, value in figures.items():
            click.echo(f"{value:10.2f}  {label}")


if __name__ == "__main__":
    main()
