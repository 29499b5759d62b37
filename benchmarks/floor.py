"""A gateway's plain step, beside the time to read as many bytes as its weights take.

    python -m benchmarks.floor

Run it on the target's machine. The two take turns, so that a drift in speed reaches both.
"""

import itertools
import statistics
import time

import click
import torch

from draftwire import Client
from draftwire_cli import flags
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.kernels.cpu.arena import Arena
from draftwire_engine.kernels.reference import ReferenceOps
from draftwire_engine.loader import Census
from draftwire_engine.models import read_family

_TURNS, _TIMES_A_TURN = 8, 8


@click.command(help=__doc__)
@flags.address_flag
def main(address: str) -> None:
    with Client(address) as client:
        checkpoint = Checkpoint(client.info().model)
        family, census = read_family(checkpoint), Census(checkpoint, ReferenceOps())
        family.build(census)
        size = census.count * family.config.dtype.itemsize
        words = Arena().take(size).view(torch.float32).fill_(1)  # On huge pages, as weights are.
        steps, reads = [], []
        for _ in range(_TURNS):
            stream = client.generate(
                "Once", max_tokens=1 + _TIMES_A_TURN, ignore_eos=True, num_speculative_tokens=0
            )
            steps += _gaps([time.perf_counter() for _ in stream])
            ends = [time.perf_counter()]
            for _ in range(_TIMES_A_TURN):
                words.sum()
                ends.append(time.perf_counter())
            reads += _gaps(ends)
    step, read = statistics.median(steps), statistics.median(reads)
    click.echo(f"a plain step: {step * 1e3:.0f} ms")
    click.echo(f"reading {size / 1e9:.2f} GB: {read * 1e3:.0f} ms")
    click.echo(f"step / reading: {step / read:.2f}")


def _gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


if __name__ == "__main__":
    main()
