"""What adapters add to a step, and what replacing the weights costs beside loading them.

    python -m benchmarks.lora MODEL [--rows 1 --rows 8] [--quantization int8]

The adapters are random and cover every projection. Each row is a sequence, and the rows take the
adapters in turn. The base runs on an engine without --enable-lora, and the sides take turns.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle

import click

from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_engine.batch import NO_SLOT, Segment
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.footprint import Blueprint
from draftwire_engine.kernels import select_ops
from draftwire_engine.layers.loader import Loader
from draftwire_engine.lora.adapter import random_adapter
from draftwire_engine.options import ONLINE_QUANTIZATIONS, EngineOptions
from draftwire_engine.platform.device import synchronize
from draftwire_target.verify.step import Verifier

_ADAPTERS, _CONTEXT = 4, 64
_LOAD_TURNS = 3


def medians(sides: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Returns seconds. The first turn only warms up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + turns):
        for name, run in sides.items():
            started = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def report(title: str, seconds: dict[str, float]) -> None:
    (name, first), *others = seconds.items()
    ratios = ", ".join(f"{other} {each / first:.2f}x" for other, each in others)
    click.echo(f"{title}: {name} {first * 1000:.1f} ms, {ratios}")


def stepper(engine: Engine) -> Callable[[int, list[int]], object]:
    """Returns a function that runs one step of that many rows, over those slots."""
    verifier, greedy = Verifier(engine), SamplingOptions()
    engine.pool.reserve("prompt", _CONTEXT + 1)
    pages = list(engine.pool.pages_of("prompt"))
    verifier.verify([Segment(pages, 0, range(_CONTEXT), TokenTree(), greedy)])

    def step(rows: int, slots: list[int]) -> object:
        pairs = zip(range(rows), cycle(slots))
        return verifier.verify(
            [Segment(pages, _CONTEXT, [0], TokenTree(), greedy, lora_slot=x) for _, x in pairs]
        )

    return step


def time_steps(
    model: str, options: EngineOptions, rank: int, row_counts: tuple[int, ...], turns: int
) -> None:
    with_slots = replace(options, enable_lora=True, max_loras=_ADAPTERS, max_lora_rank=rank)
    plain, adapted = (Engine(open_checkpoint(model), each) for each in (options, with_slots))
    assert adapted.lora
    projections = {name: x for name, x in adapted.lora.shapes.items() if "layers." in name}
    for slot in range(_ADAPTERS):
        adapted.set_adapter(slot, random_adapter(projections, rank, seed=slot))
    base, step = stepper(plain), stepper(adapted)
    for rows in row_counts:
        sides = {
            "base": partial(base, rows, [NO_SLOT]),
            "base with --enable-lora": partial(step, rows, [NO_SLOT]),
            "one adapter": partial(step, rows, [0]),
        }
        if rows >= _ADAPTERS:
            sides["four adapters"] = partial(step, rows, [*range(_ADAPTERS)])
        report(f"{rows} rows", medians(sides, turns))


def time_replacement(model: str, options: EngineOptions) -> None:
    checkpoint = open_checkpoint(model)
    engine = Engine(checkpoint, options)

    def read_and_pack() -> None:
        fresh = open_checkpoint(str(checkpoint.folder))
        blueprint, dtype = Blueprint.of_model(fresh, options), engine.config.dtype
        ops, positions = select_ops(options, engine.device, dtype), _CONTEXT + MAX_DRAFT_NODES
        blueprint.build(Loader(fresh, ops, dtype, positions, engine.ranks, options.quantization))
        synchronize(engine.device)

    sides: dict[str, Callable[[], object]] = {
        "reading and packing": read_and_pack,
        "replacing": partial(engine.replace_model, str(checkpoint.folder)),
    }
    report("weights", medians(sides, _LOAD_TURNS))


@click.command(help=__doc__)
@click.argument("model")
@click.option("--rows", "row_counts", type=click.IntRange(1), multiple=True, default=(1, 4, 8, 32))
@click.option("--rank", type=click.IntRange(1), default=16)
@click.option("--turns", type=click.IntRange(1), default=20)
@click.option("--quantization", type=click.Choice(ONLINE_QUANTIZATIONS))
def main(
    model: str, row_counts: tuple[int, ...], rank: int, turns: int, quantization: str | None
) -> None:
    options = EngineOptions(quantization=quantization, max_model_len=2 * _CONTEXT)
    try:
        time_steps(model, options, rank, row_counts, turns)
        time_replacement(model, options)
    except StartupError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
